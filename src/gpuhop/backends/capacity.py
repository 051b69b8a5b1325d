"""Ask one target, of any kind, what it has."""

import importlib
from collections.abc import Iterator

from ..model import capacity
from ..model.capacity import Capacity
from ..model.target import POD_KINDS, Target
from ..remote.host import capacity as machine
from ..remote.system.errors import GpuhopError
from .base import reach


def ask(target: Target) -> Iterator[Capacity]:
    """Ever fuller answers, so that a quota command which hangs costs nothing else."""
    if target.kind in POD_KINDS:
        yield importlib.import_module(
            f".{target.backend_kind}.capacity".replace("runpod", "cloud.runpod"), __package__
        ).ask(target)
        return
    transport = reach(target)
    if target.kind == "slurm":
        from ..remote.schedulers.slurm import capacity as slurm_capacity

        facts = transport.call(slurm_capacity.survey)
    else:
        facts = transport.call(machine.box)
    nodes = [capacity.node_from_json(each) for each in facts["nodes"]]
    nodes = [node._replace(gpus=capacity.by_type(node.gpus) or capacity.UNKNOWN) for node in nodes]
    found = capacity.of_nodes(nodes, facts["waiting"], facts["notes"])
    yield (found := found._replace(gpus=found.gpus or capacity.UNKNOWN) if target.kind == "slurm" else found)
    if "quota" in target.settings:
        try:
            yield found._replace(quota=transport.call(machine.quota, target.settings["quota"]))
        except GpuhopError as error:
            yield found._replace(notes=[*found.notes, f"the quota is unknown: {error}"])
