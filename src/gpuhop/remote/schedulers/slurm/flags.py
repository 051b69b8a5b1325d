"""These functions parse the user's raw sbatch flags. One that clashes with ours is merged or refused, never dropped."""

import re
from typing import Optional, Sequence

from ...batch_script.directives import GPU_FLAGS, Directives, is_gpu
from ...batch_script.options import parse_typed
from ...system.errors import GpuhopError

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
_JOINERS = {"gres": ",", "constraint": "&", "exclude": ","}


def parse(arguments: Sequence[str]) -> Directives:
    """Return raw flags as directives by long name. Refuse those that gpuhop must control, and conflicting repeats."""
    directives: Directives = {}
    for name, value in parse_typed(arguments):
        if name in _REFUSED:
            raise GpuhopError(f"the sbatch flag --{name} cannot be passed on: {_REFUSED[name]}")
        if name in directives and directives[name] != value:
            if name not in _JOINERS:
                raise GpuhopError(f"the sbatch flag --{name} is given twice, as {directives[name]} and as {value}")
            value = _join(name, directives[name], value)
        directives[name] = value
    return directives


def counts_tasks(directives: Directives) -> bool:
    return any(name.startswith("ntasks") or name == "gpus-per-task" for name in directives)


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
    asked = [item for item in (directives.get("gres") or "").split(",") if is_gpu(item)]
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
    dropped = [*sizing, "exclusive", *(["time"] if stage == "smoke" else [*GPU_FLAGS, "gres", "constraint"])]
    kept = {name: value for name, value in directives.items() if name not in dropped}
    for name in kept.keys() & {*GPU_FLAGS, "gres"}:
        items = (kept[name] or "").split(",")
        kept[name] = ",".join(re.sub(r"(^|:)\d+$", r"\g<1>1", i) if name != "gres" or is_gpu(i) else i for i in items)
    return kept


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
