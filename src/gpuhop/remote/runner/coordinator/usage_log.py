"""This module writes a start's `usage.jsonl`."""

import contextlib
import time
from typing import Dict, List, Sequence

from ...system import files
from ...system.files import Json
from ..messages import UsageSample

_ROWS_PER_AGE = 100


class UsageLog:
    """This sums up samples in rows. A row covers a hundredth of the start's age, so a week takes under 1,000."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._ages: Dict[str, float] = {}
        self._waiting: Dict[str, List[UsageSample]] = {}  # The samples of each node's next row.
        self._sampled_at: Dict[str, float] = {}
        self._is_first = True

    def add(self, node: str, sample: UsageSample) -> None:
        """Add a sample, which stands for the `seconds` before it."""
        if self._waiting.get(node) and _labels(self._waiting[node][0]) != _labels(sample):
            self._write(node)
        self._ages[node] = self._ages.get(node, 0.0) + sample.seconds
        waiting = self._waiting.setdefault(node, [])
        waiting.append(sample)
        self._sampled_at[node] = time.time()
        if sum(each.seconds for each in waiting) >= self._ages[node] / _ROWS_PER_AGE:
            self._write(node)

    def close(self) -> None:
        for node in list(self._waiting):
            self._write(node)

    def _write(self, node: str) -> None:
        samples = self._waiting.pop(node)
        row = {
            "event": "usage",
            "node": node,
            "time": round(self._sampled_at[node], 2),
            "seconds": round(sum(sample.seconds for sample in samples), 2),
            "gpus": [_sum_up(samples, at) for at in range(len(samples[0].gpus))],
        }
        if row["gpus"]:
            with contextlib.suppress(OSError), open(self._path, "ab") as file:  # This log must never fail a job.
                file.write(files.pack(row) if self._is_first else files.dumps(row))
                self._is_first = False


def _labels(sample: UsageSample) -> List[str]:
    return [gpu.label for gpu in sample.gpus]


def _sum_up(samples: List[UsageSample], at: int) -> Json:
    """Return one GPU's entry of a row, with its means weighted by time."""
    known = [(sample.seconds, *sample.gpus[at][1:]) for sample in samples if sample.gpus[at].percent is not None]
    label = samples[0].gpus[at].label
    if not known:
        return {"gpu": label, "samples": 0}
    seconds, percents, megabytes, capacities, tasks = zip(*known)

    def mean(values: Sequence[int]) -> float:
        return float(round(sum(value * span for value, span in zip(values, seconds)) / (sum(seconds) or 1), 2))

    each = [used // count for used, count in zip(megabytes, tasks) if used and count]
    return {
        "gpu": label,
        "samples": len(known),
        "percent": mean(percents),
        "tasks": mean(tasks),
        "megabytes": max(filter(None, megabytes), default=None),
        "task_megabytes": max(each, default=None),
        "capacity": capacities[-1],
    }
