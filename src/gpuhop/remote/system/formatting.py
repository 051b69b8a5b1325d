"""These functions format the numbers and phrases that the runner and the client both print."""

import re
import signal
from typing import Iterable, List

OUT_OF_MEMORY = "it ran out of memory. Ask for more with --mem"
# What a job has done, by its state, where that is not the state's own word.
ENDINGS = {
    "timeout": "timed out",
    "lost": "is lost",
    "cancelled": "was cancelled",
    "preempted": "was preempted",
    "oom": "failed",
}
# What a task has done, by the cause for which the runner failed it.
TASK_FAULTS = {"diverged": "diverged", "task-idle": "went quiet"}


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 task" or "1,200 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> List[str]:
    """Return sorted numbers as ranges, such as "0-3" and "7"."""
    runs: List[List[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return [f"{first}-{last}" if last > first else str(first) for first, last in runs]


def duration(seconds: float) -> str:
    """Return a duration in the short form that `--time` accepts: 0.25s, 42s, 3m07s, 2h05m, 3d04h."""
    if seconds < 9.995:
        return f"{round(seconds, 2):g}s"
    whole = round(seconds)
    for size, unit, part, part_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size}{unit}" + (f"{rest:02d}{part_unit}" if rest else "")
    return f"{whole}s"


def exit_code(code: int) -> str:
    """Describe an exit code, with the name of the signal if it stands for one."""
    try:
        return f"exit code {code} ({signal.Signals(code - 128).name})"
    except ValueError:
        return f"exit code {code}"


def setup_failure(code: int) -> str:
    how = f"failed with {exit_code(code)}" if code else "was cut short by `exit` or `exec`"
    return f"setup {how}, so no task started"


def idle_task(seconds: float) -> str:
    return f"it printed nothing for {duration(seconds)} (--task-idle)"


def money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.005 or not dollars else "under $0.01"


def without_escapes(text: str) -> str:
    """Return the text without the sequences that a terminal would obey."""
    return re.sub(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)?", "", text)
