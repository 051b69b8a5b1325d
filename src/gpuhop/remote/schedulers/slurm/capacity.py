"""These functions ask Slurm which GPUs are free, who holds the others, and how many jobs wait."""

import re
from typing import Dict, List, Optional, Sequence

from ...gpus.capacity import UNKNOWN, Capacity, Gpus, Holder, Node, by_type, of_nodes
from ...system.errors import GpuhopError
from ...system.hostlist import expand
from .commands import Commands

_NODE_FIELDS = ("NodeList", "Partition", "Available", "CPUsState", "Gres", "GresUsed")
_TRES_FIELDS = ("tres-alloc", "tres-per-node", "tres-per-job", "tres-per-task", "tres-per-socket")
# Any other word or mark, such as drain, reserved or * for no response, keeps jobs off a node.
_TAKES_JOBS = re.compile(
    r"((idle|mixed|allocated|completing|planned|cloud|dynamic(_norm)?|power(ed_down|ing_up))[-+~#]*)+"
)


def cluster_capacity(commands: Commands) -> Capacity:
    try:
        rows = _rows(commands, ["sinfo", "-N"], (*_NODE_FIELDS, "StateComplete"))
    except GpuhopError as error:
        if "format" not in str(error):
            raise
        rows = []
    if not rows or not rows[0][-1]:  # Slurm 20.11 lacks that field.
        rows = _rows(commands, ["sinfo", "-N"], (*_NODE_FIELDS, "StateLong"))
    nodes = parse_nodes(rows)
    counts_gpus = any(node.gpus for node in nodes.values())
    waiting, notes = None, []
    try:
        waiting = _read_queue(commands, nodes, counts_gpus)
        if re.search(r"^PrivateData\s*=.*\bjobs\b", commands.run(["scontrol", "show", "config"]).out, re.M):
            notes.append(f"Slurm shows only your own jobs, of which {waiting} wait")
            waiting = None
    except GpuhopError as error:
        notes.append(str(error))
    if not counts_gpus:
        idle = sum(node.state == "idle" for node in nodes.values())
        notes.append(f"Slurm counts no GPUs here. Of the {len(nodes)} nodes that it shows, {idle} are idle")
    shown = [node for node in nodes.values() if node.gpus or not counts_gpus]
    found = of_nodes([node._replace(gpus=by_type(node.gpus) or UNKNOWN) for node in shown], waiting, notes)
    return found._replace(gpus=found.gpus or UNKNOWN)


def _rows(commands: Commands, command: List[str], fields: Sequence[str]) -> List[List[str]]:
    """Run sinfo or squeue for those fields, and return the cells of each row."""
    done = commands.run([*command, "-h", "-O", ",".join(f"{field}:|" for field in fields)])
    if done.code:
        raise GpuhopError(f"{command[0]} says: {done.output}")
    rows = ([cell.strip() for cell in line.split("|")[:-1]] for line in done.out.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def parse_nodes(rows: List[List[str]]) -> Dict[str, Node]:
    """Return the nodes in sinfo's rows, by name. A node has a row for each of its partitions."""
    served = {row[0] for row in rows if row[2] == "up"}
    nodes: Dict[str, Node] = {}
    for name, partition, _, cpus, gres, used, state in rows:
        if name not in nodes:
            is_open = bool(_TAKES_JOBS.fullmatch(state.lower()))
            if is_open and name not in served:
                is_open, state = False, f"{state}, but no partition is up"
            gpus = _gpus(gres, used)
            if is_open and cpus.split("/")[1:2] == ["0"] and any(each.free for each in gpus):
                is_open, state = False, f"{state}, no CPU is free"
            gpus = gpus if is_open else [each._replace(free=0) for each in gpus]
            nodes[name] = Node(name, state, gpus, [], [])
        nodes[name] = nodes[name]._replace(groups=[*nodes[name].groups, partition.rstrip("*")])
    return nodes


def _gpus(gres: str, used: str) -> List[Gpus]:
    """Return a node's GPUs by type, from its Gres and GresUsed. The free count is None where that is unclear."""
    totals, taken = _counts(gres, "gpu"), _counts(used, "gpu")
    if len(totals) == 1 and taken:
        taken = dict.fromkeys(totals, sum(taken.values()))
    # A GPU that is shared out in shards does not count as used, and nor does Slurm always name a used one's type.
    is_shared = any(any(_counts(used, name).values()) for name in ("shard", "mps"))
    is_clear = taken and not is_shared and all(kind in totals for kind in taken if taken[kind])
    return [
        Gpus(kind or None, max(total - taken.get(kind, 0), 0) if is_clear else None, total)
        for kind, total in totals.items()
    ]


def _counts(text: str, name: str) -> Dict[str, int]:
    """Count a resource by type in a list such as `gpu:a100:4(S:0-1),gpu:(null):2(IDX:0,3),shard:8`."""
    counts: Dict[str, int] = {}
    for entry in re.sub(r"\([^)]*\)|:no_consume", "", text).split(","):
        match = re.fullmatch(name + r"(?::([^:]*))??(?::(\d+))?", entry)
        if match:
            kind = match.group(1) or ""
            counts[kind] = counts.get(kind, 0) + int(match.group(2) or 1)
    return counts


def _read_queue(commands: Commands, nodes: Dict[str, Node], counts_gpus: bool) -> int:
    """Add to each node the jobs that hold it, and return how many jobs wait."""
    waiting = 0
    fields = ("JobArrayID", "UserName", "StateCompact", "NodeList", *_TRES_FIELDS)
    for job, user, state, hosts, *tres in _rows(commands, ["squeue", "-a", "-r", "-t", "PD,R,CF,CG"], fields):
        if counts_gpus and not any(_requested_gpus(text) for text in tres):
            continue
        if state == "PD":
            waiting += 1
        names = expand(hosts)
        allocated, per_node, per_job = tres[:3]
        each = None
        if len(names) == 1:
            each = _requested_gpus(allocated) or _requested_gpus(per_job)
        if not each:
            each = _requested_gpus(per_node)
        for name in (name for name in names if name in nodes):
            nodes[name] = nodes[name]._replace(holders=[*nodes[name].holders, Holder(user, f"job {job}", each)])
    return waiting


def _requested_gpus(tres: str) -> Optional[int]:
    """Return the number of GPUs in `cpu=4,gres/gpu=2,gres/gpu:h100=2`, `gres:gpu:h100:2` or `gres/gpu`, if any."""
    counts = _counts(re.sub(r"gres[:/]", "", tres).replace("=", ":"), "gpu")
    return counts.get("") or sum(counts.values()) or None
