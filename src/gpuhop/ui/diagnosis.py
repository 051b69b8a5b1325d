"""This module formats a diagnosis, for `why` and for the summary at a job's end."""

from ..remote.diagnosis import cudnn, root_cause
from ..remote.system import formatting
from ..remote.system.files import Json
from . import output

_GROUPS_SHOWN = 10


def describe(found: Json, with_evidence: bool = True) -> list[str]:
    """Return the lines of a diagnosis, given as the JSON of `why`. They are safe to print."""
    rows = []
    for group in found.get("groups", [found])[:_GROUPS_SHOWN]:
        code = "" if group["cause"] == "none" else f" [{group['cause']}]"
        rows.append(f"{_which_tasks(group.get('tasks', []))}{group['summary']}{code}")
        if with_evidence:
            rows += [f"  {each['line'] or '':>6} | {each['text']}" for each in group["evidence"]]
        if group["cause"] != "none" or group["fix"] != root_cause.of_cause("none").fix:
            first, *rest = group["fix"].split("\n")
            rows += [f"  Fix: {first}", *(f"       {line}" for line in rest)]
    if len(found.get("groups", [])) > _GROUPS_SHOWN:
        rows.append(f"and {len(found['groups']) - _GROUPS_SHOWN} more causes, which --json lists")
    read = sum(len(group["tasks"]) for group in found.get("groups", []))
    if read < found.get("failed", 0):
        rows.append(f"That is a sample of {read:,} of the {found['failed']:,} tasks that failed")
    if "running" in found:
        rows.append(found["running"])
    for run in found.get("earlier_runs", []):
        rows.append(f"An earlier run in this log ended at line {run['line']}: {run['summary']} [{run['cause']}]")
    attempts = found.get("attempts", [])
    for attempt in attempts:
        shard = f" of shard {attempt['shard']}" if any(each["shard"] for each in attempts) else ""
        ending = ": ".join(filter(None, [attempt["state"], attempt["reason"]]))
        rows.append(f"Attempt {attempt['attempt']}{shard}: {ending}. {attempt['summary'] or ''}".rstrip())
    for gpu in found.get("gpus", []):
        use = "nvidia-smi does not say" if gpu["percent"] is None else f"{gpu['percent']}% busy, {gpu['megabytes']} MB"
        rows.append(f"{gpu['node']} GPU {gpu['gpu']}: {use}".strip())
    rows += found.get("stacks", [])
    if "cudnn" in found:
        rows += cudnn.describe(found["cudnn"])
    return [output.plain(row) for row in rows]


def _which_tasks(tasks: list[int]) -> str:
    """Return the words that put a group's tasks before its cause."""
    if len(tasks) > 1:
        return f"{formatting.count(len(tasks), 'task')} ({root_cause.format_ranges(tasks)}): "
    return f"Task {tasks[0]}: " if tasks else ""
