"""These functions parse the values of directives in Slurm's formats. Each raises ValueError with the expected form."""

import math
import re
import signal
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

_LARGEST_INDEX = 4000000
_MEGABYTES = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024, "t": 1024 * 1024}
_WARNING_SECONDS = 60


class Array(NamedTuple):
    """This is the value of --array."""

    indices: List[int]  # In ascending order.
    limit: Optional[int]  # How many elements may run at once.
    step: int  # Slurm reports the first that the value has.


class Signal(NamedTuple):
    """This is the value of --signal."""

    name: str
    seconds: int  # Before the time limit.
    is_for_script: bool  # `B:` sends it to the script alone. Otherwise it goes to the tasks of its steps.
    for_reservations: bool  # `R:`


class Export(NamedTuple):
    """This is the value of --export."""

    inherits_all: bool
    inherited: List[str]
    assigned: Dict[str, str]


def count(text: str) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", text):
        raise ValueError("a whole number")
    return int(text)


def least_nodes(text: str) -> int:
    """Return the smallest number of nodes in `2`, `2-4` or `2,4,8`."""
    if not re.fullmatch(r"\s*[0-9]{1,9}([-,:][0-9]{1,9})*\s*", text):
        raise ValueError("a number of nodes, or a range")
    return min(int(re.split("[-:]", part)[0]) for part in text.split(","))


def seconds(text: str) -> Optional[float]:
    """Return a time limit, which Slurm rounds up to a whole minute, or None for no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    if not re.fullmatch(r"[0-9]{1,9}-|([0-9]{1,9}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}", text):
        raise ValueError("MINUTES[:SECONDS], HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]")
    parts = [int(part) for part in re.findall("[0-9]+", text)]
    if "-" in text:
        units = [86400, 3600, 60, 1]
    elif len(parts) == 3:
        units = [3600, 60, 1]
    else:
        units = [60, 1]
    return 60.0 * math.ceil(sum(part * unit for part, unit in zip(parts, units)) / 60) or None


def megabytes(text: str) -> int:
    match = re.fullmatch(r"\s*\+?([0-9]{1,12})(?:([kmgt])(?:i?b)?)?", text.lower())
    if not match:
        raise ValueError("a whole number with K, M, G or T")
    return math.ceil(int(match.group(1)) * _MEGABYTES[match.group(2) or ""])


def gpus(text: str) -> Tuple[Optional[str], int]:
    """Return the type and the number in `[TYPE:]N`, `TYPE`, or a list of those. Several types count as none."""
    types, total = set(), 0
    for item in text.split(","):
        model, _, number = item.rpartition(":")
        if not re.fullmatch("[0-9]{1,9}", number):
            model, number = item.rstrip(":"), "1"
        types.add(model or None)
        total += int(number)
    return (types.pop() if len(types) == 1 else None), total


def array(text: str) -> Array:
    """Parse `0-15`, `1,3,8-12`, `0-15:4`, and any of them with `%N`."""
    indices: Set[int] = set()
    for part in filter(None, text.split(",")):
        match = re.fullmatch(r"\[?\s*([0-9]+)\]?(?:-([0-9]+)\]?(?::([0-9]+)\]?)?)?(%.*)?", part)
        if not match:
            raise ValueError("indices such as 0-15, 1,3,7 or 0-15:4, with %N for at most N at once")
        first, last, step = int(match.group(1)), int(match.group(2) or match.group(1)), int(match.group(3) or 1)
        if not first <= last <= _LARGEST_INDEX or not step:
            raise ValueError(f"ranges that go up, to at most {_LARGEST_INDEX:,}")
        indices.update(range(first, last + 1, step))
    if not indices:
        raise ValueError("at least one index")
    limit, steps = re.search(r"%0*([1-9][0-9]*)", text), re.findall(r":([0-9]+)", text)
    return Array(sorted(indices), int(limit.group(1)) if limit else None, int(steps[0]) if steps else 1)


def warning_signal(text: str) -> Signal:
    match = re.fullmatch(r"(R?B?R?):?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", text.upper())
    names = {str(int(number)): number.name for number in signal.Signals}
    names.update({name[3:]: name for name in signal.Signals.__members__})
    if not match or match.group(2) not in names:
        raise ValueError("[B:]SIGNAL[@SECONDS]")
    before = int(match.group(3)) if match.group(3) else _WARNING_SECONDS
    return Signal(names[match.group(2)], before, "B" in match.group(1), "R" in match.group(1))


def export(text: str) -> Export:
    """Parse `ALL`, `NONE`, or a list of names and assignments, in which quotes protect commas."""
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)
    keywords = {"ALL", "NONE", "NIL"}
    inherited = [item for item in items if "=" not in item and item.upper() not in keywords]
    pairs = (item.partition("=") for item in items if "=" in item)
    assigned = {name: value for name, _, value in pairs}
    return Export("ALL" in map(str.upper, items), inherited, assigned)
