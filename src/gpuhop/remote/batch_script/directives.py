"""These functions read a script's #SBATCH lines as `sbatch` does, and merge sets of directives."""

import os
import re
from typing import Collection, Dict, List, Mapping, NamedTuple, Optional

from ..system.errors import GpuhopError
from . import options

Directives = Dict[str, Optional[str]]  # By long name. One that takes no value has None.
AnyDirectives = Mapping[str, Optional[str]]

GPU_FLAGS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
MEMORY_FLAGS = ("mem", "mem-per-cpu", "mem-per-gpu")
CPU_FLAGS = ("cpus-per-task", "cpus-per-gpu")
TASK_FLAGS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
REQUEUE_FLAGS = ("requeue", "no-requeue")
# The runner or the client carries these out.
NOT_FOR_SLURM = ("job-name", "output", "error", "input", "open-mode", "chdir", "array", "signal", "clusters")
# A job's settings can say these in place of the script.
IN_SETTINGS = ("nodes", "time", "partition", "account", "qos", *TASK_FLAGS, *CPU_FLAGS, *MEMORY_FLAGS, *REQUEUE_FLAGS)

_CUMULATIVE = ("mail-type", "gres-flags")  # Repeats of these add up. Of any other, the last one counts.
_SPACE = " \t\r\f\v"
_DIRECTIVE = re.compile(r"#SBATCH|#SLURM(?=\s*-)")
_OF_ANOTHER_SCHEDULER = re.compile(r"#(PBS|BSUB)\s+-")
_HETEROGENEOUS = re.compile(r"\s*(hetjob|packjob)(\s|$)|\s*:", re.IGNORECASE)


class Header(NamedTuple):
    """A header is what a script says to `sbatch`."""

    directives: Directives
    unread_lines: List[int]  # The numbers of the lines that look like directives, and are not.


def interpreter(script: bytes) -> List[str]:
    """Return the program of a script's #! line and any argument, as the kernel splits them; or none without one."""
    first_line = os.fsdecode(script.partition(b"\n")[0])
    return first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []


def read(text: str) -> Header:
    """Return the directives before a script's first command."""
    words: List[str] = []
    unread = []
    is_in_header = True
    for number, line in enumerate(text.split("\n"), 1):
        prefix = _DIRECTIVE.match(line)
        stripped = line.strip(_SPACE)
        if prefix and is_in_header:
            if _HETEROGENEOUS.match(line, prefix.end()):
                raise GpuhopError(f"line {number} makes it a heterogeneous job, which gpuhop cannot run")
            words += _words(line[prefix.end() :], number)
        elif re.match(r"#SBATCH\s+-", stripped) or (_OF_ANOTHER_SCHEDULER.match(line) and is_in_header):
            unread.append(number)
        elif stripped and not stripped.startswith("#"):
            is_in_header = False
    pairs, rest = options.parse(words, options.SBATCH)
    if rest[:1] == [":"]:
        raise GpuhopError("the `:` among its directives makes it a heterogeneous job, which gpuhop cannot run")
    if rest:
        where = f"after {options.as_flags(dict(pairs[-1:]))[0]}" if pairs else "in its first #SBATCH line"
        raise GpuhopError(f"{rest[0]!r} {where} is no option. Quote a value with spaces, and put # before a comment")
    directives: Directives = {}
    for name, value in pairs:
        if name in REQUEUE_FLAGS:
            directives = without(directives, REQUEUE_FLAGS)
        if name in _CUMULATIVE and value and directives.get(name) not in (None, value):
            value = f"{directives[name]},{value}"
        directives[name] = value
    return Header(directives, unread)


def _words(line: str, number: int) -> List[str]:
    """Split the rest of a directive's line. Quotes group, a backslash escapes, and `#` begins a comment."""
    words: List[str] = []
    word, quote = "", ""
    characters = iter(line.lstrip(_SPACE))
    is_between_words = False
    for character in characters:
        if character in _SPACE and not quote:
            if not word and not is_between_words:  # sbatch reads no further after an empty word.
                return words
            words += [word] if word else []
            word, is_between_words = "", True
            continue
        is_between_words = False
        if character == "\\":
            word += next(characters, "")
        elif character == quote:
            quote = ""
        elif character in "\"'" and not quote:
            quote = character
        elif character == "#" and not quote:
            break
        else:
            word += character
    if quote:
        raise GpuhopError(f"line {number} has a {quote} that is not closed")
    return [*words, word] if word else words


def override(lower: AnyDirectives, upper: AnyDirectives) -> Directives:
    """Merge two sets of directives. One of `upper` also displaces those that say the same in another way."""
    kept = without_gpus(lower) if asks_for_gpus(upper) else dict(lower)
    for group in (MEMORY_FLAGS, CPU_FLAGS, REQUEUE_FLAGS):
        if upper.keys() & set(group):
            kept = without(kept, group)
    return {**kept, **upper}


def without(directives: AnyDirectives, names: Collection[str]) -> Directives:
    return {name: value for name, value in directives.items() if name not in names}


def without_gpus(directives: AnyDirectives) -> Directives:
    """Return the directives without their request for GPUs. Other generic resources stay."""
    kept = without(directives, [*GPU_FLAGS, "ntasks-per-gpu"])
    for name in ("gres", "tres-per-task"):
        others = [item for item in (kept.pop(name, None) or "").split(",") if item and not is_gpu(item)]
        if others:
            kept[name] = ",".join(others)
    return kept


def asks_for_gpus(directives: AnyDirectives) -> bool:
    in_lists = gpu_items(directives, "gres") + gpu_items(directives, "tres-per-task")
    return bool(in_lists) or any(name in directives for name in GPU_FLAGS)


def gpu_items(directives: AnyDirectives, name: str) -> List[str]:
    """Return the GPUs in a list of generic resources, each as `[TYPE:]N`, `TYPE` or ""."""
    items = filter(is_gpu, (directives.get(name) or "").split(","))
    return [item.partition("gpu")[2][1:].replace("=", ":") for item in items]


def is_gpu(resource: str) -> bool:
    return bool(re.match(r"(gres[/:])?gpu([:=]|$)", resource))
