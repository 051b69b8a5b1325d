"""This module works out what a set of directives asks for, on each node."""

import math
from typing import Callable, NamedTuple, Optional, Tuple, TypeVar

from ..system import hostlist
from ..system.errors import GpuhopError
from . import values
from .directives import MEMORY_FLAGS, AnyDirectives, gpu_items

Value = TypeVar("Value")
_Gpus = Tuple[Optional[str], int]


class Request(NamedTuple):
    """A request is the resources of a job, or of one element of an array. None is what the directives leave open."""

    nodes: int
    tasks_per_node: int
    gpus: Optional[int]
    gpu_type: Optional[str]
    cpus: Optional[int]
    mem: Optional[int]  # In bytes.
    time: Optional[float]


def value(directives: AnyDirectives, name: str, parse: Callable[[str], Value]) -> Optional[Value]:
    """Return a directive's parsed value, or None if it is not given."""
    text = directives.get(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        hint = ". Slurm fills in no variables in a directive" if "$" in (text or "") else ""
        raise GpuhopError(f"--{name}={text} is not valid: it takes {error}{hint}") from None


def of(directives: AnyDirectives) -> Request:
    """Return the request. Where Slurm is free to choose the number of nodes, this takes the smallest."""
    on_each_node = _gpus(directives, "gpus-per-node") or _gpus_in_list(directives, "gres")
    for_each_task = _gpus(directives, "gpus-per-task") or _gpus_in_list(directives, "tres-per-task")
    in_all = _gpus(directives, "gpus")
    tasks, per_node = value(directives, "ntasks", values.count), value(directives, "ntasks-per-node", values.count)
    if in_all and for_each_task and not tasks:
        tasks = in_all[1] // max(for_each_task[1], 1)
    nodes = value(directives, "nodes", values.least_nodes)
    if not nodes:
        nodes = max(
            len(set(hostlist.expand(directives.get("nodelist") or ""))),
            math.ceil(tasks / per_node) if tasks and per_node else 1,
            math.ceil(in_all[1] / on_each_node[1]) if in_all and on_each_node and on_each_node[1] else 1,
        )
    nodes = min(nodes, tasks or nodes)
    per_node = math.ceil(tasks / nodes) if tasks else per_node
    per_gpu, for_each_socket = value(directives, "ntasks-per-gpu", values.count), _gpus(directives, "gpus-per-socket")

    gpu_type: Optional[str] = None
    gpus: Optional[int] = None
    if on_each_node:
        gpu_type, gpus = on_each_node
    elif in_all:
        gpu_type, gpus = in_all[0], math.ceil(in_all[1] / nodes)
    elif for_each_task:
        gpu_type, gpus = for_each_task[0], for_each_task[1] * (per_node or 1)
    elif for_each_socket:
        sockets = value(directives, "sockets-per-node", values.count) or 1
        gpu_type, gpus = for_each_socket[0], for_each_socket[1] * sockets
    elif per_gpu and per_node:
        gpus = math.ceil(per_node / per_gpu)
    per_node = per_node or (per_gpu or 0) * (gpus or 0) or 1
    cpus = (value(directives, "cpus-per-task", values.count) or 0) * per_node
    cpus = cpus or (value(directives, "cpus-per-gpu", values.count) or 0) * (gpus or 0)
    mem = _memory(directives, cpus or per_node, gpus or 0)
    return Request(nodes, per_node, gpus, gpu_type, cpus or None, mem, value(directives, "time", values.seconds))


def _gpus(directives: AnyDirectives, name: str) -> Optional[_Gpus]:
    return value(directives, name, values.gpus) if directives.get(name) else None


def _gpus_in_list(directives: AnyDirectives, name: str) -> Optional[_Gpus]:
    items = gpu_items(directives, name)
    return values.gpus(",".join(items)) if items else None


def _memory(directives: AnyDirectives, cpus: int, gpus: int) -> Optional[int]:
    """Return the bytes on each node. `--mem=0` is all that a node has, and gives None."""
    given = [name for name in MEMORY_FLAGS if name in directives]
    if len(given) > 1:
        raise GpuhopError(f"--{given[0]} and --{given[1]} cannot go together. Keep one of them")
    if not given:
        return None
    times = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}[given[0]]
    return (value(directives, given[0], values.megabytes) or 0) * times * (1 << 20) or None
