"""These functions parse the values that people type. Each raises ValueError with a sentence for the user."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..remote.system.formatting import count
from .spelling import suggestion

MOST_TASKS_PER_GPU = 1024
AUTO = "auto"

_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_UNIT_NAMES = r"weeks?|w|days?|d|hours?|hrs?|h|minutes?|mins?|ms|m|seconds?|secs?|s"
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_SET_BY_GPUHOP = r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|GPUHOP_(JOB|TASK|SLOT|ATTEMPT|OUT|START)"


class GpuRequest(NamedTuple):
    """A `GpuRequest` is the parsed value of -g."""

    type: str | None
    number: int
    fraction: float | None = None  # Of that one GPU.


def duration(text: str) -> float:
    """Return the seconds in `3h30m`, `1.5h`, `3:30:00` or Slurm's `2-12:00:00`."""
    typed = text.strip().lower()
    part = rf"({_NUMBER})\s*({_UNIT_NAMES})\s*"
    if re.fullmatch(f"(?:{part})+", typed):
        return sum(float(n) * _SECONDS[u if u == "ms" else u[0]] for n, u in re.findall(part, typed))
    clock = re.fullmatch(r"()([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", typed) or re.fullmatch(
        r"([0-9]{1,9})-([0-9]{1,2})(?::([0-5]?[0-9]))?(?::([0-5]?[0-9]))?", typed
    )
    if clock:
        return float(sum(int(n or 0) * _SECONDS[u] for n, u in zip(clock.groups(), "dhms", strict=True)))
    if pair := re.fullmatch(r"([0-9]+):([0-9]+)", typed):
        raise ValueError(f"'{text}' is ambiguous. Write {pair[1]}h{pair[2]}m or {pair[1]}m{pair[2]}s")
    if re.fullmatch(_NUMBER, typed):
        if float(typed) == 0:
            return 0.0
        raise ValueError(f"'{text}' has no unit. Write {typed}s, {typed}m or {typed}h")
    raise ValueError(f"'{text}' is not a duration. Write, for example, 90s, 3h30m or 3:30:00")


def time_limit(text: str) -> float:
    """Return the seconds in a duration that must not be zero."""
    seconds = duration(text)
    if not seconds:
        raise ValueError("a time limit must be more than zero")
    return seconds


def pause(text: str) -> float:
    """Return the seconds in a short duration, where a bare number can only mean seconds."""
    return float(text) if re.fullmatch(_NUMBER, text.strip()) else duration(text)


def window(text: str) -> list[str | float]:
    """Return a unit and two ends, from `100..104`, which includes both steps, or from `30s..35s`."""
    ends = [end.strip() for end in text.split("..")]
    if len(ends) != 2 or not all(ends):
        raise ValueError(f"'{text}' is not FROM..TO. Write steps, as 100..104, or time, as 30s..35s")
    if all(re.fullmatch(r"[0-9]+", end) for end in ends):
        first, last = map(whole_number, ends)
        if first < 2:
            raise ValueError("a step begins where the one before it ends, so the earliest is 2")
        if first <= last:
            return ["steps", first, last]
    elif duration(ends[0]) < duration(ends[1]):
        return ["seconds", duration(ends[0]), duration(ends[1])]
    raise ValueError(f"'{text}' must end after it begins")


def size(text: str) -> int:
    """Return the bytes in `200M`, `1.5GB` or `32GiB`. Units are powers of 1024, as in Slurm."""
    match = re.fullmatch(rf"({_NUMBER})\s*([kmgt])(?:i?b?)", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"'{text}' is not a size. Write, for example, 500M or 32G")
    return max(1, round(float(match[1]) * (1 << 10 * ("kmgt".index(match[2]) + 1))))


def show_size(number: float) -> str:
    """Format a number of bytes, as in `1.5 GB`."""
    if number < 1024:
        return count(int(number), "byte")
    for unit in ("KB", "MB", "GB"):
        number /= 1024
        if number < 1024:
            return f"{number:.0f} {unit}" if number >= 10 else f"{number:.1f} {unit}"
    return f"{number / 1024:.1f} TB"


def whole_number(text: str) -> int:
    if re.fullmatch(r"[0-9]{10,}", text.strip()):
        raise ValueError(f"{text} is too large")
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if whole_number(text) == 0:
        raise ValueError("it must be 1 or more")
    return int(text)


def tasks_per_gpu_or_auto(text: str) -> int | str:
    if text.lower() == AUTO:
        return AUTO
    if not text.isdigit():
        raise ValueError(f"it must be a whole number, or {AUTO}")
    return tasks_per_gpu(text)


def tasks_per_gpu(text: str) -> int:
    if positive(text) > MOST_TASKS_PER_GPU:
        raise ValueError(f"the limit is {MOST_TASKS_PER_GPU:,} on a GPU")
    return int(text)


def gpus(text: str) -> GpuRequest:
    """Parse `[TYPE:]N`, where N is a count or a fraction of one GPU."""
    match = re.fullmatch(r"(?:([A-Za-z0-9][\w .+!-]*):)?(?:([0-9]{1,6})|(0?\.[0-9]*[1-9][0-9]*))", text.strip())
    if not match:
        hint = " It is a count; to choose cards, set CUDA_VISIBLE_DEVICES" if "," in text else ""
        raise ValueError(f"'{text}' is not [TYPE:]N, such as 2 or h100:8.{hint}")
    return GpuRequest(match[1], int(match[2])) if match[2] else GpuRequest(match[1], 1, float(match[3]))


def dollars(text: str) -> float:
    match = re.fullmatch(rf"\$?\s*({_NUMBER})\s*(?:usd|\$)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"'{text}' is not an amount of dollars. Write, for example, 15 or 2.50")
    return float(match[1])


def regex(text: str) -> str:
    """Accept a regular expression, unless it matches empty text."""
    try:
        matches_anything = re.search(text, "")
    except re.error as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}") from None
    if matches_anything:
        raise ValueError(f"'{text}' matches even an empty log")
    return text


def metric_pattern(text: str) -> str:
    """Accept a regular expression that has a named group."""
    try:
        names = re.compile(text).groupindex
    except re.error as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}") from None
    if not names:
        raise ValueError(f"'{text}' names no metric. Put each value in a named group, as in: score (?P<score>\\S+)")
    return text


def metric_name(text: str) -> str:
    if not text.strip():
        raise ValueError("it takes the name of a metric, such as val_loss")
    return text


def pruner(text: str) -> str:
    """Return `asha[:FIRST[:FACTOR]]` with both numbers filled in, or "" for `none`."""
    if text == "none":
        return ""
    match = re.fullmatch(r"asha(?::([0-9]{1,9})(?::([0-9]{1,9}))?)?", text)
    if not match:
        raise ValueError(f"'{text}' is not asha[:FIRST[:FACTOR]], such as asha or asha:2:4")
    first, factor = int(match[1] or 1), int(match[2] or 3)
    if first < 1 or factor < 2:
        raise ValueError("the first rung must be 1 or more, and the factor 2 or more")
    return f"asha:{first}:{factor}"


def boolean(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


def label(text: str) -> str:
    """Accept `KEY=VALUE`, and return it unchanged."""
    if not re.fullmatch(r"[\w./!+-]+=\S*", text):
        raise ValueError(f"'{text}' is not KEY=VALUE")
    return text


def toleration(text: str) -> str:
    """Accept a Kubernetes toleration, `KEY[=VALUE][:EFFECT]`, and return it unchanged."""
    if not re.fullmatch(r"[\w./-]+(=[\w.-]*)?(:(NoSchedule|PreferNoSchedule|NoExecute))?", text):
        raise ValueError(f"'{text}' is not KEY[=VALUE][:EFFECT], such as nvidia.com/gpu:NoSchedule")
    return text


def price(text: str) -> str:
    """Accept `KEY=DOLLARS`, and return it unchanged."""
    dollars(label(text).partition("=")[2])
    return text


def url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+\S*", text):
        raise ValueError(f"'{text}' must begin with https:// or http://")
    return text


def notify_address(text: str) -> str:
    """Accept `mailto:` with addresses, or a URL. An error does not repeat the text, which may be a secret."""
    mailbox = r"[\w.!#$%&'*+=^`{}~][\w.!#$%&'*+=^`{}~-]*(@[\w.-]+)?"
    if re.fullmatch(rf"mailto:{mailbox}(,{mailbox})*", text, re.ASCII):
        return text
    url = re.fullmatch(
        r"https?://([^\s/@]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?([/?][!-~]*)?", text, re.ASCII
    )
    if url and int(url["port"] or 0) < 65536:
        return text
    raise ValueError("it takes mailto:NAME@DOMAIN, or a URL that begins with https:// or http:// and has no spaces")


def variable_name(text: str) -> str:
    """Accept the name of an environment variable, unless gpuhop sets it for each task."""
    if not re.fullmatch(_VARIABLE, text):
        # The text is not repeated: if typed by mistake, it may be the secret itself.
        raise ValueError("it takes only the name of an environment variable, such as HF_TOKEN")
    if re.fullmatch(_SET_BY_GPUHOP, text):
        raise ValueError(f"gpuhop sets {text} for each task. To choose GPUs, export CUDA_VISIBLE_DEVICES first")
    return text


def assignment(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE` into a variable's name and its value."""
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(_VARIABLE, name):
        raise ValueError(f"'{name}' is not NAME=VALUE. To pass a variable on without storing it, use --secret")
    return variable_name(name), value


def job_name(text: str) -> str:
    if not text.strip() or len(text) > 100 or not text.isprintable() or text.startswith("-"):
        raise ValueError("a name is up to 100 printable characters, and does not begin with '-'")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that accepts one of these choices."""

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"'{text}' is not one of {', '.join(choices)}.{suggestion(text, choices)}")
        return text

    return parse


def some_of(*choices: str) -> Callable[[str], list[str]]:
    """Return a parser for a comma-separated list of these choices, in either case."""
    return lambda text: [one_of(*choices)(each.strip().lower()) for each in text.split(",")]


def word(text: str) -> str:
    if not re.fullmatch(r"[^\s-]\S*", text):
        raise ValueError(f"'{text}' must be one word, and not begin with '-'")
    return text


def signal_name(text: str) -> str:
    return "SIG" + one_of("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")(text.upper().removeprefix("SIG"))


def mount(text: str) -> str:
    """Return a mount as SRC:DST or SRC:DST:ro, where an empty DST stands for SRC."""
    match = re.fullmatch(r"([^:,]+)(?::(/[^:,]*)?)??(?::(ro|rw))?", text)
    if not match:
        raise ValueError(f"'{text}' is not SRC[:DST[:ro]], with an absolute DST and no commas")
    suffix = ":ro" if match[3] == "ro" else ""
    return f"{match[1]}:{match[2] or ''}{suffix}"


def module(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise ValueError(f"'{text}' is not the name of a module, such as torch._dynamo. For several, repeat the option")
    return text


def port(text: str) -> list[int]:
    """Return the port on this machine and the job's port, from `[LOCAL:]PORT`."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text.strip())
    numbers = [int(match[1] or match[2]), int(match[2])] if match else [0]
    if not all(0 < number < 65536 for number in numbers):
        raise ValueError(f"'{text}' is not [LOCAL:]PORT, such as 6006 or 7000:6006")
    return numbers


def pattern(text: str) -> str:
    """Accept a glob that stays within the job's working folder, and return it without a leading `./`."""
    if not text or text.startswith(("/", "~")) or ".." in text.split("/"):
        raise ValueError(f"'{text}' must lie within the job's working folder")
    return text.removeprefix("./") or "."


def cluster(text: str) -> str:
    if "," in text or text == "all":
        raise ValueError("it names one cluster. Make a target for each")
    return word(text)


def srun_flag(text: str) -> str:
    """Parse a flag for srun. Refuse one that would change a step's shape or take its input and output."""
    if not text.startswith("--"):
        raise ValueError("write each flag in its long form, with its value, as in --mpi=pmix")
    if re.match(r"--(nodes|nodelist|ntasks|export|overlap|exclusive|label|input|output|error|pty|kill-on)", text):
        raise ValueError(f"gpuhop relies on its own value of {text.partition('=')[0]}")
    return text
