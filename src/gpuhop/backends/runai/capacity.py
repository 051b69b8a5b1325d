"""These functions read a cluster's GPUs from either generation of `runai`, whose output varies by release."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...remote.gpus import capacity
from ...remote.gpus.capacity import Capacity, Gpus, Holder, Node
from ...remote.schedulers.runai import Failed
from . import cli

_DENIED = re.compile(r"permission|forbidden|not authorized|access denied", re.I)


class _Workload(NamedTuple):
    """A `_Workload` is one row of runai's list of workloads."""

    is_waiting: bool
    holder: Holder
    node: str | None = None


def cluster_capacity(runai: cli.Runai, config: Mapping[str, Any]) -> Capacity:
    is_v1 = runai.generation == 1
    notes = ["waiting jobs and holders are those of the projects that you may see"]
    try:
        output = runai.run(["list", "nodes"] if is_v1 else ["node", "list", "--json"])
        nodes = parse_v1_nodes(output) if is_v1 else parse_v2_nodes(output)
    except Failed as error:
        if not _DENIED.search(str(error)):
            raise
        nodes = None
        notes.append(f"you may not list nodes. {error}")
    listing = ["list", "jobs"] if is_v1 else ["workload", "list", "--json"]
    try:
        output = runai.run([*listing, "-A"])
    except Failed:
        project = ["-p", config["project"]] if "project" in config else []
        output = runai.run([*listing, *project])
        notes[0] = "waiting jobs and holders are those of your project"
    workloads = _v1_workloads(output) if is_v1 else _v2_workloads(output)
    is_cut_short = not is_v1 and cli._json(output).get("nextToken")
    working = [each for each in workloads if not each.is_waiting and each.holder.gpus != 0]
    placed = [node._replace(holders=[w.holder for w in working if w.node == node.name]) for node in nodes or []]
    found = capacity.of_nodes(placed, None if is_cut_short else sum(each.is_waiting for each in workloads), notes)
    names = {node.name for node in placed}
    return found._replace(
        gpus=capacity.UNKNOWN if nodes is None else found.gpus,
        holders=[each.holder for each in working if each.node not in names],
    )


def parse_v1_nodes(output: str) -> list[Node]:
    """Parse the first generation's table of nodes.

    Its groups of columns, such as GPU, are named in a line above the titles and separated by bars.
    """
    lines = output.splitlines()
    top = next((n for n, line in enumerate(lines) if line.startswith("NAME ")), 0)
    groups = [name.strip() for name in lines[top - 1].split("│")] if top else []
    if not top and "No available node" not in output:
        raise Failed(f"runai's list of nodes cannot be read: {output[:300]}")
    if "GPU" not in groups:
        return [Node(line.split()[0], line.split()[1].lower(), capacity.UNKNOWN) for line in _body(lines, top)]
    at, nodes = groups.index("GPU"), []
    for line in _body(lines, top):
        row = dict(zip(_cells(lines[top].split("│")[at]), _cells(line.split("│")[at]), strict=False))
        kind, total = row.get("TYPE", "-"), _count(row.get("CAPACITY", row.get("ALLOCATABLE")))
        if total or (total is None and kind not in ("-", "")):
            name, state = line.split()[:2]
            nodes.append(_node(name, state, Gpus(None if kind == "-" else kind, _count(row.get("FREE")), total)))
    return nodes


def parse_v2_nodes(output: str) -> list[Node]:
    """Parse the second generation's JSON list of nodes.

    A user's setting switches the rows to another shape, with only the chosen columns.
    """
    listed, nodes = cli._json(output), []
    if listed.get("nextToken"):
        raise Failed("runai listed only some of the nodes")
    for row in listed.get("nodes") or []:
        info = row.get("gpuInfo") or {}
        total = _count(info.get("gpuCount", str(row.get("gpuAllocation")).partition("/")[2]))
        kind = info.get("gpuType") or row.get("gpuType") or None
        if total or (total is None and kind):
            node = _node(row.get("name", "?"), row.get("status"), Gpus(kind, _count(row.get("freeGpu")), total))
            nodes.append(node._replace(groups=[row[key] for key in ("nodePool", "nodepool") if row.get(key)]))
    return nodes


def _node(name: str, state: str | None, gpus: Gpus) -> Node:
    state = (state or "unknown").lower()
    if state == "unknown":
        gpus = gpus._replace(free=None)
    elif state != "ready":
        gpus = gpus._replace(free=0)
    return Node(name, state, [gpus])


def _v1_workloads(output: str) -> list[_Workload]:
    """Parse the first generation's table of jobs, and return those that ask for GPUs."""
    lines, found = output.splitlines(), []
    top = next((n for n, line in enumerate(lines) if line.startswith("NAME ")), None)
    if top is None:
        raise Failed(f"runai's list of jobs cannot be read: {output[:300]}")
    columns = [(match[0], match.start()) for match in re.finditer(r"\S+( \S+)*", lines[top])]
    for line in lines[top + 1 :]:
        row = {title: line[start:].split("  ")[0] for title, start in columns}
        gpus = re.match(r"([\d.]+) \(([\d.]+)\)", row.get("GPUs Allocated (Requested)", ""))
        if gpus and float(gpus[2]):
            holder = Holder(row.get("USER") or row.get("PROJECT"), row["NAME"], float(gpus[1]))
            is_waiting = row.get("STATUS", "").lower() == "pending" and not holder.gpus
            found.append(_Workload(is_waiting, holder, row.get("NODE")))
    return found


def _v2_workloads(output: str) -> list[_Workload]:
    """Parse the second generation's JSON list, and return the workloads that wait, run or hold GPUs."""
    found = []
    for row in cli._json(output).get("workloads") or []:
        phase = str(row.get("phase") or row.get("status")).lower()
        gpus = row["allocatedResources"].get("gpu", 0) if row.get("allocatedResources") else None
        if phase in ("pending", "running") or gpus:
            found.append(_Workload(phase == "pending", Holder(row.get("projectName"), row.get("name", "?"), gpus)))
    return found


def _body(lines: list[str], top: int) -> list[str]:
    """Return the rows of a table, which follow the titles on line `top` and their underlining."""
    return [line for line in lines[top + 2 :] if len(line.split()) > 1 and line.count("│") == lines[top].count("│")]


def _cells(text: str) -> list[str]:
    return re.split(r"\s{2,}", text.strip())


def _count(value: object) -> int | None:
    """Return the value as an integer, or None if it is not a number."""
    return int(float(str(value))) if re.fullmatch(r"\d+(\.\d+)?", str(value)) else None
