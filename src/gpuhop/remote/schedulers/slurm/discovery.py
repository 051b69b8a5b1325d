"""These functions ask Slurm about its partitions, accounts and processors, for `target add` and `image build`."""

import os
import re
from typing import Dict, List, Optional

from ...system import login
from ...system.errors import GpuhopError
from ..site import Partition, Site
from . import commands


def describe_site() -> Site:
    listed = commands.run(["sinfo", "-h", "-o", "%P|%l|%G"])
    if listed.code:
        raise GpuhopError(f"Slurm is installed on {os.uname().nodename}, but sinfo says: {listed.output}")
    partitions = parse_partitions(listed.out)
    done = commands.run(["sacctmgr", "-n", "-P", "show", "associations", f"user={login.user()}", "format=account"])
    accounts = [] if done.code else sorted(set(done.out.split()))

    settings = {}
    with_gpus = [partition for partition in partitions if partition.gpus]
    if with_gpus:
        settings["partition"] = max(with_gpus, key=lambda each: (each.default, "gpu" in each.name)).name
    else:
        settings["gpu_request"] = "none"
    if len(accounts) == 1:
        settings["account"] = accounts[0]
    return Site(partitions, accounts, settings)


def parse_partitions(text: str) -> List[Partition]:
    """Parse rows of `name|time limit|gres`, where gres is like `gpu:a100:4(S:0-1),shard:8` or `(null)`."""
    partitions: Dict[str, Partition] = {}
    for marked, limit, resources in (line.strip().split("|") for line in text.splitlines() if line.count("|") == 2):
        name = marked.rstrip("*")
        partition = partitions.get(name) or Partition(name, marked != name, limit, [])
        gpus = [gres[4:] for gres in re.sub(r"\([^)]*\)", "", resources).split(",") if gres.startswith("gpu:")]
        partitions[name] = partition._replace(gpus=list(dict.fromkeys([*partition.gpus, *gpus])))
    return list(partitions.values())


def node_architectures(partition: Optional[str]) -> List[str]:
    """Return the processor types of the partition's nodes, or of those with GPUs if it has any.

    A login node may be of another type.
    """
    defaults = [
        name[:-1] for name in commands.run(["sinfo", "--noheader", "--format=%P"]).out.split() if name[-1] == "*"
    ]
    wanted = set(partition.split(",") if partition else defaults)
    done = commands.run(["scontrol", "--oneliner", "show", "nodes"])
    if done.code:
        raise GpuhopError(f"Slurm cannot tell the nodes' architecture: {done.output[-1500:]}")
    nodes = [dict(re.findall(r"(?<!\S)(Arch|Partitions|Gres)=(\S+)", line)) for line in done.out.splitlines()]
    nodes = [node for node in nodes if not wanted or wanted & set(node.get("Partitions", "").split(","))]
    nodes = [node for node in nodes if "gpu" in node.get("Gres", "")] or nodes
    return sorted({node["Arch"] for node in nodes if "Arch" in node})
