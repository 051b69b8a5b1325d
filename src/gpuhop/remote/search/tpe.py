"""These functions turn a sweep's results into a request for `payloads/tpe.py`, and its answer into parameters."""

import math
import zlib
from typing import Dict, List, Mapping, Optional, Tuple

from ..jobdir.journal import CANCELLED, PRUNED, RUNNING, SUCCEEDED, UNFINISHED, Ledger
from ..jobdir.tasks import TaskList
from ..system.files import Json
from .space import Distribution, Search


def request(search: Search, sample: int, maximizes: bool, tasks: TaskList, ledger: Ledger) -> Json:
    """Return the request for a sample. The tasks that share their drawn values, as seeds do, are one trial."""
    groups: Dict[Tuple[Optional[float], ...], List[int]] = {}
    for number in range(ledger.total):
        if ledger.attempts[number] and ledger.states[number] != CANCELLED and tasks[number].awaited_sample is None:
            parameters = tasks[number].parameters
            point = tuple(_number(each, parameters[name]) for name, each in search.space.items())
            groups.setdefault(point, []).append(number)
    trials = [
        dict(_trial(members, ledger), parameters=dict(zip(search.space, point)))
        for point, members in groups.items()
        if None not in point
    ]
    return {
        "space": search.to_json()["space"],
        "seed": zlib.crc32(f"{search.seed} {sample}".encode()),
        "direction": "maximize" if maximizes else "minimize",
        "trials": trials,
    }


def parameters_of(search: Search, answer: Mapping[str, float]) -> Dict[str, str]:
    return {
        name: each.choices[int(answer[name])] if each.kind == "choice" else each.text(answer[name])
        for name, each in search.space.items()
    }


def _number(distribution: Distribution, text: str) -> Optional[float]:
    """Return the number that stands for a value, or None for one from outside the distribution, as `extend` may add."""
    if distribution.kind == "choice":
        return distribution.choices.index(text) if text in distribution.choices else None
    try:
        value = int(text) if distribution.kind == "randint" else float(text)
    except ValueError:
        return None
    if distribution.step:  # Rounding may have taken it past a bound.
        return min(max(value, distribution.a), distribution.b)
    return value if distribution.a <= value <= distribution.b else None


def _trial(tasks: List[int], ledger: Ledger) -> Json:
    """Return how a sample has fared, in Optuna's terms."""
    record = ledger.search
    values = [record.values.get(task, math.nan) for task in tasks if ledger.states[task] == SUCCEEDED]
    finite = [value for value in values if math.isfinite(value)]
    if finite:
        return {"state": "COMPLETE", "value": sum(finite) / len(finite), "rungs": []}
    if any(ledger.states[task] in (RUNNING, *UNFINISHED) for task in tasks):
        return {"state": "RUNNING", "value": None, "rungs": []}
    # Optuna learns nothing from a failed trial, and would go back to where tasks crash or diverge. A pruned one with
    # no value ranks last.
    lost = [(record.pruned_at[task], task) for task in tasks if ledger.states[task] == PRUNED]
    rungs = [[reports, record.rungs[reports][task]] for reports, task in sorted(lost)[-1:]]
    return {"state": "PRUNED", "value": None, "rungs": [rung for rung in rungs if math.isfinite(rung[1])]}
