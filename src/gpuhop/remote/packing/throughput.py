"""These functions compare a GPU's total progress at two numbers of tasks."""

import math
from collections import defaultdict
from enum import Enum
from typing import Dict, Hashable, List, NamedTuple, Optional, Sequence

# Until samples show how much they scatter, they are taken to do so by a tenth.
_ASSUMED_DEVIATION = 0.1
_MOST_FREEDOM = 30  # So that the scatter of tasks long past does not outweigh that of the present ones.
_BLOCK = 16
_SHARE_FINISHED = 0.8
_FEWEST_SAMPLES = 2
_CHANGE = math.log(1.3)
_STANDARD_ERRORS_OF_A_CHANGE = 4


class Measure(Enum):
    """A measure is a way to count work."""

    STEPS = "steps"  # Those of a running task, compared only with its own earlier ones.
    STEPS_OF_TASKS = "steps of tasks"  # All those of a task that has ended, over its whole time.
    TASKS = "tasks"


class Sample(NamedTuple):
    """A sample is the work that one task did in a span of time."""

    series: Hashable  # Samples can be compared only within a series.
    began: float
    seconds: float
    work: float
    tasks: float  # The mean number on its GPU meanwhile.

    @property
    def log_throughput(self) -> float:
        """This is the logarithm of the work that the GPU would do in a second, if all its tasks were like this."""
        return math.log(self.tasks * self.work / self.seconds)


class Comparison(NamedTuple):
    """A comparison says how many times as much a GPU does now as it did before."""

    ratio: float
    error: float  # The standard error of the ratio's logarithm.
    samples: int
    samples_before: int
    is_upper_bound: bool = False  # Whether many of the tasks behind it have yet to end.


class Scatter(NamedTuple):
    """This is the variance of the samples' logarithms within a series, and its degrees of freedom."""

    variance: float = _ASSUMED_DEVIATION**2
    freedom: int = 1

    def including(self, samples: Sequence[Sample]) -> "Scatter":
        """Return the scatter once these samples, all taken at one number, are counted too.

        It is taken within blocks of samples, so that a slow drift does not pass for noise.
        """
        freedom = min(self.freedom, _MOST_FREEDOM)
        squares = self.variance * freedom
        for values in _by_series(samples).values():
            for first in range(0, len(values), _BLOCK):
                block = values[first : first + _BLOCK]
                mean = _mean(block)
                squares += sum((value - mean) ** 2 for value in block)
                freedom += len(block) - 1
        return Scatter(squares / freedom, freedom)


def compare(before: Sequence[Sample], after: Sequence[Sample], earlier: Scatter) -> Optional[Comparison]:
    """Compare the samples of each series that both lists have, and pool the results.

    Series run side by side and suffer the same disturbances, so their number does not make the result more certain.
    """
    old, new = _by_series(before), _by_series(after)
    pairs = [(old[series], new[series]) for series in new if series in old]
    samples = max((len(second) for _, second in pairs), default=0)
    if samples < _FEWEST_SAMPLES:
        return None
    weights = [1 / (1 / len(first) + 1 / len(second)) for first, second in pairs]
    differences = [_mean(second) - _mean(first) for first, second in pairs]
    difference = sum(weight * each for weight, each in zip(weights, differences)) / sum(weights)
    error = math.sqrt(earlier.including(before).including(after).variance / max(weights))
    return Comparison(math.exp(difference), error, samples, max(len(first) for first, _ in pairs))


def compare_tasks(
    before: Sequence[Sample], ended: Sequence[Sample], running: Sequence[Sample], due: float, earlier: Scatter
) -> Optional[Comparison]:
    """Compare the whole tasks that began before the time `due`. Those that are `running` count as if they ended now.

    The first tasks to end are the shortest, so they alone would flatter any number.
    """
    ended, running = ([sample for sample in samples if sample.began <= due] for samples in (ended, running))
    found = compare(before, [*ended, *running], earlier)
    return found and found._replace(is_upper_bound=len(ended) < _SHARE_FINISHED * found.samples)


def change(samples: Sequence[Sample], latest: int, earlier: Scatter) -> Optional[float]:
    """Return the throughput in the latest few samples over that in the others, if it clearly differs."""
    found = compare(samples[:-latest], samples[-latest:], earlier) if len(samples) >= 2 * latest else None
    if found and abs(math.log(found.ratio)) > max(_CHANGE, _STANDARD_ERRORS_OF_A_CHANGE * found.error):
        return found.ratio
    return None


def _by_series(samples: Sequence[Sample]) -> Dict[Hashable, List[float]]:
    values = defaultdict(list)
    for sample in samples:
        values[sample.series].append(sample.log_throughput)
    return values


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
