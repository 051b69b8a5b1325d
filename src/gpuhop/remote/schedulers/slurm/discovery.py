"""These functions ask Slurm about its partitions, accounts, defaults and processors."""

import os
import re
from typing import Dict, List, Optional

from ...batch_script import values
from ...system import login
from ...system.errors import GpuhopError
from ..site import CpuDefaults, Defaults, Partition, Site
from .commands import Commands

_QUICK_SECONDS = 10.0  # For what a job can be submitted without.
_PARTITIONS_TO_TRY = 5


def describe_site(commands: Commands) -> Site:
    listed = commands.run(["sinfo", "-h", "-o", "%P|%l|%G"])
    if listed.code:
        raise GpuhopError(f"Slurm is installed on {os.uname().nodename}, but sinfo says: {listed.output}")
    partitions, found = parse_partitions(listed.out), accounts(commands)
    settings = {"account": found[0]} if len(found) == 1 else {}
    if not any(partition.gpus for partition in partitions):
        settings["gpu_request"] = "none"
    else:
        needed = _needed_partition(commands, partitions, found)
        settings.update({"partition": needed} if needed else {})
    return Site(partitions, found, settings)


def accounts(commands: Commands) -> List[str]:
    """Return the accounts that this user may charge."""
    done = commands.run(["sacctmgr", "-n", "-P", "show", "associations", f"user={login.user()}", "format=account"])
    return [] if done.code else sorted(set(done.out.split()))


def _needed_partition(commands: Commands, partitions: List[Partition], own_accounts: List[str]) -> Optional[str]:
    """Return the partition that a GPU job must name, if any. Many sites choose one by the job's time or QOS."""

    def is_accepted(*flags: str) -> bool:
        account = [f"--account={name}" for name in own_accounts[:1]]
        request = ["--test-only", "--nodes=1", "--ntasks-per-node=1", "--gres=gpu:1", "--time=1", *account, *flags]
        return not commands.sbatch("#!/bin/sh\n", *request).code

    if is_accepted():
        return None
    ranked = sorted((each for each in partitions if each.gpus), key=lambda p: (not p.default, "gpu" not in p.name))
    accepted = (each for each in ranked[:_PARTITIONS_TO_TRY] if is_accepted(f"--partition={each.name}"))
    chosen = next(accepted, ranked[0])
    return None if chosen.default else chosen.name


def partition_defaults(commands: Commands) -> Defaults:
    """Return how each partition adds CPUs, and its longest time, or nothing if Slurm does not say."""
    config = commands.run(["scontrol", "show", "config"], _QUICK_SECONDS)
    if config.code:
        return Defaults()
    partitions = commands.run(["scontrol", "--oneliner", "show", "partitions"], _QUICK_SECONDS)
    found, times = parse_cpu_defaults(config.out, partitions.out), _longest_times(partitions.out)
    preferred = login.environment().get("SBATCH_PARTITION")
    if preferred:
        found[""] = found.get(preferred, CpuDefaults(gives_whole_nodes=True))
        times[""] = times.get(preferred, 0.0)
    return Defaults(cpus=found, longest_times=times)


def _longest_times(partitions: str) -> Dict[str, float]:
    found = {}
    for line in partitions.splitlines():
        match = re.search(r"PartitionName=(\S+).* MaxTime=([\d:-]+) ", line)
        if match:
            names = [match.group(1), ""] if " Default=YES" in line else [match.group(1)]
            found.update(dict.fromkeys(names, values.seconds(match.group(2)) or 0.0))
    return found


def parse_cpu_defaults(config: str, partitions: str) -> Dict[str, CpuDefaults]:
    """Parse the output of `scontrol show config`, and of `scontrol --oneliner show partitions`."""

    def number(name: str, line: str) -> int:
        match = re.search(rf"\b{name} *= *(\d+)", f"{line}\n{config}")  # The partition's value comes first.
        return int(match.group(1)) if match else 0

    found = {}
    for line in partitions.splitlines():
        fields = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line))
        is_whole = "select/linear" in config or bool(re.search(r"OverSubscribe=EXCLUSIVE|Exclusive=(NODE|TOPO)", line))
        of_a_node = number("TotalCPUs", line) // (number("TotalNodes", line) or 1)
        defaults = CpuDefaults(is_whole, number("DefCpuPerGPU", line), number("MaxMemPerCPU", line), of_a_node)
        if "PartitionName" in fields:
            found[fields["PartitionName"]] = defaults
        if fields.get("Default") == "YES":
            found[""] = defaults
    return found


def parse_partitions(text: str) -> List[Partition]:
    """Parse rows of `name|time limit|gres`, where gres is like `gpu:a100:4(S:0-1),shard:8` or `(null)`."""
    partitions: Dict[str, Partition] = {}
    for marked, limit, resources in (line.strip().split("|") for line in text.splitlines() if line.count("|") == 2):
        name = marked.rstrip("*")
        partition = partitions.get(name) or Partition(name, marked != name, limit, [])
        gpus = [gres[4:] for gres in re.sub(r"\([^)]*\)", "", resources).split(",") if gres.startswith("gpu:")]
        partitions[name] = partition._replace(gpus=list(dict.fromkeys([*partition.gpus, *gpus])))
    return list(partitions.values())


def node_architectures(commands: Commands, partition: Optional[str]) -> List[str]:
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
