"""These functions parse a sweep's parameters, and check them against the command that they fill in."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..remote.jobdir import placeholders as own
from ..remote.jobdir.tasks import axis_size, axis_value, fill
from ..remote.system.errors import GpuhopError
from .spelling import suggestion

MOST_TASKS = 10_000_000
LONGEST_ARGUMENT = 128 * 1024 - 1  # Linux's MAX_ARG_STRLEN, less the closing NUL.


class Axis(NamedTuple):
    """An `Axis` is one parameter of a grid, with all its values."""

    name: str
    values: list[Any]  # Strings, and [first, last, width] ranges.
    typed: str | None = None  # All its values as one text, where they were given so. That may be a distribution.

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "values": self.values}


def parse_axis(text: str) -> Axis:
    name, equals, listed = text.partition("=")
    if not equals or not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"'{text}' is not NAME=VALUES, such as lr=1e-4,3e-4 or seed=0..3")
    if not listed:
        raise ValueError(f"{name} has no values")
    return Axis(name, [_parse_item(item) for item in split_values(listed)], listed)


def split_values(listed: str, strips: bool = False) -> list[str]:
    """Split at commas, but not at `\\,`, nor inside a value that begins with `[` and ends with its matching `]`.

    With `strips`, the spaces around a value are no part of it.
    """
    closers, opened = {}, []
    for bracket in re.finditer(r"[\[\]]", listed):
        if bracket[0] == "[":
            opened.append(bracket.start())
        elif opened:
            closers[opened.pop()] = bracket.end()
    ends = [comma.start() for comma in re.finditer(r"(?<!\\),", listed)] + [len(listed)]
    possible_ends = set(ends)
    items, start = [], 0
    for end in ends:
        while strips and listed[start : start + 1].isspace():
            start += 1
        is_inside_list = closers.get(start) in possible_ends and end < closers[start]
        if not is_inside_list:
            items.append(listed[start:end].replace("\\,", ","))
            start = end + 1
    return [item.strip() for item in items] if strips else items


def _parse_item(item: str) -> str | list[int]:
    """Return a range such as `0..3` as [first, last, zero-padded width], and any other value as it is."""
    ends = re.fullmatch(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})", item)
    if ends:
        is_padded = any(re.match(r"-?0[0-9]", end) for end in ends.groups())
        return [int(ends[1]), int(ends[2]), max(map(len, ends.groups())) if is_padded else 0]
    if re.fullmatch(r"-?[0-9][0-9.e-]*\.\.-?[0-9][0-9.e-]*", item):
        raise ValueError(f"'{item}' is not a range of whole numbers, such as 0..3. List other values with commas")
    return item


def placeholders(argv: Sequence[str]) -> list[str]:
    """Return the NAME of each `{NAME}` in a command."""
    return [name for word in argv for name in re.findall(r"\{([^{}]+)\}", word)]


def placeholders_without_dollar(argv: Sequence[str]) -> list[str]:
    """Return the placeholders, but leave out `${NAME}`, which is probably a shell variable."""
    return [name for word in argv for name in re.findall(r"(?<!\$)\{([^{}]+)\}", word)]


def parameters_used(texts: Iterable[str]) -> list[str]:
    """Return `{NAME}` for each `{gpuhop.param.NAME}` in those arguments and -e values, which counts as a use."""
    names = (name for name in placeholders(list(texts)) if name.startswith(own.PARAMETER))
    return [f"{{{name.removeprefix(own.PARAMETER)}}}" for name in names]


def check_own_placeholders(texts: Sequence[str], parameters: Sequence[str], warn: Callable[[str], None]) -> None:
    """Refuse a `{gpuhop.param.NAME}` that names no parameter, and warn of any other `{gpuhop.NAME}` that is unknown."""
    known = own.values("", "", 0, dict.fromkeys(parameters, ""))
    for name in dict.fromkeys(placeholders([text for text in texts if own.PREFIX in text])):
        if name.startswith("gpuhop.") and name not in known and name not in parameters:
            if name.startswith(own.PARAMETER):
                raise GpuhopError(f"no parameter fills {{{name}}}.{suggestion(name, known)}")
            warn(f"{{{name}}} is not a placeholder, so it stays as it is.{suggestion(name, known)}")


def bare_names_in_variables(env: Mapping[str, str], parameters: Sequence[str]) -> list[str]:
    """Return a hint for each `{NAME}` of a parameter in an -e value, where it is not filled."""
    return [
        f"-e {variable}: {{{name}}} stays as it is there. For the parameter, write {{{own.PARAMETER}{name}}}"
        for variable, value in env.items()
        for name in dict.fromkeys(placeholders_without_dollar([value]))
        if name in parameters
    ]


def check_grid(argv: Sequence[str], axes: Sequence[Axis], columns: Mapping[str, str], rows: int) -> int:
    """Check a sweep's parameters against its command, and return the number of tasks.

    `columns` has the longest value of each column of the table.
    """
    names = [*columns, *(axis.name for axis in axes)]
    used = placeholders(argv)
    problems = [f"the parameter '{name}' is given twice" for name in sorted(set(names)) if names.count(name) > 1]
    problems += [unused_parameter_message(name, used, names) for name in names if name not in used]
    if problems:
        raise GpuhopError("\n".join(problems))
    total = rows * math.prod(axis_size(axis.values) for axis in axes)
    check_total(total)
    check_length(fill(argv, {**columns, **{axis.name: _longest(axis) for axis in axes}}))
    return total


def check_filled(argv: Sequence[str], names: Sequence[str], unused_columns: Sequence[str]) -> None:
    """Refuse a placeholder that nothing fills, since a column that went unused was probably meant for it."""
    wanted = (name for name in placeholders_without_dollar(argv) if re.fullmatch(r"[^\W\d][\w.-]*", name))
    if unfilled := [name for name in wanted if name not in names and not name.startswith("gpuhop.")]:
        hint = suggestion(unfilled[0], filter(None, unused_columns))
        raise GpuhopError(
            f"no column or parameter fills {{{unfilled[0]}}}.{hint} The names are: {', '.join(names)}. "
            f"If it is no placeholder, write {{ {unfilled[0]} }}, or remove the columns that are not used"
        )


def check_total(total: int) -> None:
    if total > MOST_TASKS:
        raise GpuhopError(f"this sweep has more than the {MOST_TASKS:,} tasks that a job can hold. Split it")


def check_length(argv: Sequence[str], where: str = "the command") -> None:
    """Refuse a command that the system could not run, because of its length or a NUL byte."""
    if any("\0" in word for word in argv):
        raise GpuhopError(f"{where} holds a NUL byte, which no program can be given")
    sizes = [len(os.fsencode(word)) for word in argv]
    if max(sizes) > LONGEST_ARGUMENT or sum(sizes) + 9 * len(sizes) > os.sysconf("SC_ARG_MAX") - 65536:
        raise GpuhopError(f"{where} is too long for the system to run ({sum(sizes):,} bytes). Put it in a script")


def likely_mistakes(argv: Sequence[str], axes: Sequence[Axis], names: Sequence[str]) -> list[str]:
    """Return warnings about what is allowed, but is more often a mistake."""
    lone = [m[1] for m in (re.fullmatch(r"(?:[\w.-]+=)?\{([A-Za-z_]\w*)\}", word) for word in argv) if m]
    found = [f"{{{name}}} is not a parameter, so it stays as it is" for name in lone if name not in names]
    for axis in axes:
        if any(isinstance(value, str) and (not value or value != value.strip()) for value in axis.values):
            found.append(f"a value of {axis.name} is empty or has a space at one end. Values stay as typed")
    return found


def unused_parameter_message(name: str, used: list[str], names: list[str]) -> str:
    """Return the message for a parameter that the command does not use, with the nearest placeholder."""
    import difflib

    unfilled = [each for each in used if each not in names]
    spare = {each.lower(): each for each in unfilled or used}
    nearest = difflib.get_close_matches(name.lower(), spare, n=1, cutoff=0)
    hint = f" The nearest placeholder is {{{spare[nearest[0]]}}}." if nearest else ""
    return f"the command never uses the parameter '{name}'.{hint} Put {{{name}}} where its value goes, or remove it"


def _longest(axis: Axis) -> str:
    """Return the longest value of an axis, without expanding its ranges."""
    ends = (axis_value([item], end) for item in axis.values for end in (0, axis_size([item]) - 1))
    return max(ends, key=lambda value: len(os.fsencode(value)))
