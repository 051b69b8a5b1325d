"""These functions parse the user's raw sbatch flags. One that clashes with ours is merged or refused, never dropped."""

import re
import shlex
from typing import Dict, List, Optional, Sequence, Tuple

from ...system.errors import GpuhopError

Directives = Dict[str, Optional[str]]

_SHORT = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "D": "chdir", "d": "dependency",
    "e": "error", "G": "gpus", "H": "hold", "J": "job-name", "k": "no-kill", "M": "clusters", "N": "nodes",
    "n": "ntasks", "o": "output", "p": "partition", "Q": "quiet", "q": "qos", "t": "time", "W": "wait",
    "w": "nodelist", "x": "exclude", "h": "help", "V": "version",
}  # fmt: skip
_OURS = "gpuhop relies on its own value"
_REFUSED = {
    "job-name": "gpuhop finds the job by its name. Use --name",
    "output": "logs go to the job folder",
    "error": "logs go to the job folder",
    "array": "use `sweep --jobs N`",
    "chdir": "use --workdir",
    "export": "use -e and --secret",
    "export-file": "use -e and --secret",
    "requeue": "use gpuhop's --requeue",
    "signal": "use --requeue and --save-signal",
    "test-only": "use --dry-run, or `gpuhop target check`",
    "clusters": "set the target's `cluster`",
    "container-image": "use --image",
    "environment": "use --image",
    **dict.fromkeys(("open-mode", "parsable", "quiet", "wait", "wrap", "help", "usage", "version"), _OURS),
}
_GPU_FLAGS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# Flags that say the same thing, and the option of ours that says it.
_OVERLAPPING = {
    ("nodes",): "--nodes",
    ("time",): "-t",
    ("partition",): "--partition",
    ("account",): "--account",
    ("qos",): "--qos",
    ("mem", "mem-per-cpu", "mem-per-gpu"): "--mem",
    ("cpus-per-task", "cpus-per-gpu"): "--cpus",
    ("ntasks-per-node", "ntasks", "ntasks-per-gpu"): "--cpus or --ranks-per-gpu",
    ("no-requeue", "requeue"): "--requeue",
}
_KNOWN = {
    *_SHORT.values(),
    *_REFUSED,
    *_GPU_FLAGS,
    "gres",
    "comment",
    *(name for names in _OVERLAPPING for name in names),
}
_JOINERS = {"gres": ",", "constraint": "&", "exclude": ","}


def parse(arguments: Sequence[str]) -> Directives:
    """Return raw flags as directives by long name. Refuse those that gpuhop must control, and conflicting repeats."""
    directives: Directives = {}
    for name, value in _pairs(arguments):
        if name in _REFUSED:
            raise GpuhopError(f"the sbatch flag --{name} cannot be passed on: {_REFUSED[name]}")
        if name in directives and directives[name] != value:
            if name not in _JOINERS:
                raise GpuhopError(f"the sbatch flag --{name} is given twice, as {directives[name]} and as {value}")
            value = _join(name, directives[name], value)
        directives[name] = value
    return directives


def asks_for_gpus(directives: Directives) -> bool:
    gres = (directives.get("gres") or "").split(",")
    return any(name in directives for name in _GPU_FLAGS) or any(map(_is_gpu, gres))


def counts_tasks(directives: Directives) -> bool:
    return any(name.startswith(("ntasks", "tasks-per-node")) or name == "gpus-per-task" for name in directives)


def with_gpus_for_each_node(directives: Directives, nodes: int) -> Directives:
    """Return the directives with --gpus as a number for each node. Slurm would spread it unevenly."""
    if nodes == 1 or "gpus" not in directives or gpus_per_node(directives, nodes):
        return directives
    model, colon, total = (directives["gpus"] or "").rpartition(":")
    if not total.isdigit() or int(total) % nodes or "," in model:
        raise GpuhopError(
            f"the sbatch flag --gpus={directives['gpus']} cannot be divided among {nodes} nodes. "
            "Use -g, which counts for each node"
        )
    rest = {name: value for name, value in directives.items() if name != "gpus"}
    return {**rest, "gpus-per-node": f"{model}{colon}{int(total) // nodes}"}


def gpus_per_node(directives: Directives, nodes: int) -> Optional[int]:
    """Return how many GPUs the flags ask for on each node, or None if they do not tell."""
    asked = [item for item in (directives.get("gres") or "").split(",") if _is_gpu(item)]
    per_node = directives.get("gpus-per-node")
    if not per_node and nodes == 1:
        per_node = directives.get("gpus")
    if per_node:
        asked += per_node.split(",")
    counts = [item.rpartition(":")[2] for item in asked if item]
    return sum(int(count) if count.isdigit() else 1 for count in counts) or None


def for_stage(directives: Directives, stage: str) -> Directives:
    """Return the directives without those that size the real job.

    A smoke stage keeps one GPU of the same type, and any other stage has none.
    """
    sizing = [name for names in _OVERLAPPING for name in names if name not in ("partition", "account", "qos", "time")]
    dropped = [*sizing, "exclusive", *(["time"] if stage == "smoke" else [*_GPU_FLAGS, "gres", "constraint"])]
    kept = {name: value for name, value in directives.items() if name not in dropped}
    for name in kept.keys() & {*_GPU_FLAGS, "gres"}:
        items = (kept[name] or "").split(",")
        kept[name] = ",".join(re.sub(r"(^|:)\d+$", r"\g<1>1", i) if name != "gres" or _is_gpu(i) else i for i in items)
    return kept


def _is_gpu(gres: str) -> bool:
    return gres.split(":")[0] in ("gpu", "gres/gpu")


def merge(ours: Directives, theirs: Directives) -> Directives:
    """Return our directives together with the user's, and refuse a flag that clashes with one of our options."""
    merged = dict(ours)
    for name, value in theirs.items():
        if name == "gres" and name in ours:
            value = _join(name, ours[name], value)
        elif not (name in ours and ours[name] == value):
            for names, option in _OVERLAPPING.items():
                if name in names and any(other in ours for other in names):
                    raise GpuhopError(f"the sbatch flag --{name} clashes with gpuhop's {option}. Use just {option}")
        merged[name] = value
    return merged


def _join(name: str, first: Optional[str], second: Optional[str]) -> str:
    """Combine two values of a flag that may be repeated."""
    parts = [part or "" for part in (first, second)]
    return _JOINERS[name].join(f"({part})" if "|" in part and part[0] not in "[(" else part for part in parts)


def _pairs(arguments: Sequence[str]) -> List[Tuple[str, Optional[str]]]:
    """Return the long name and the value of each flag."""
    pairs: List[Tuple[str, Optional[str]]] = []
    for word in (word for argument in arguments for word in _split(argument)):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            pairs.append((_spelled_out(name), value if equals else None))
        elif word.startswith("-") and word[1:2].isalpha():
            pairs.append((_SHORT.get(word[1], word[1]), word[2:] or None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = (pairs[-1][0], word)
        else:
            raise GpuhopError(f"'{word}' is not an sbatch flag. Write, for example, --sbatch=--constraint=h100")
    return pairs


def _split(argument: str) -> List[str]:
    """Split an argument as a shell would, unless it is one flag with a value.

    `--comment=two words` is one flag, and `-C h100 --exclusive` is two.
    """
    if not argument.isprintable():
        raise GpuhopError(f"an sbatch flag cannot hold a line break or a control character: {argument!r}")
    if not argument.startswith("-") or (
        "=" in argument.split()[0] and " -" not in argument and argument[-1] not in "\"'"
    ):
        return [argument]
    try:
        return shlex.split(argument)
    except ValueError as error:
        raise GpuhopError(f"cannot read the sbatch flag {argument}: {error}") from None


def _spelled_out(name: str) -> str:
    """Return the full name of an abbreviated flag. sbatch takes any start of a name that is not ambiguous."""
    longer = [known for known in _KNOWN if known.startswith(name)]
    return longer[0] if len(longer) == 1 and name != "container" else name
