"""These functions choose which of a user's #SBATCH directives Slurm sees."""

from typing import Sequence, Tuple

from ...batch_script import directives, request, values
from ...batch_script.directives import AnyDirectives, Directives, without
from ...jobdir.spec import Settings
from ...system import formatting
from ...system.errors import GpuhopError
from ..base import WARNING_SIGNAL, Config
from . import flags, resources


def for_own_allocation(settings: Settings, config: Config) -> Tuple[Directives, Settings]:
    """Return the script's directives as they stand, except where a setting differs from them, and the settings."""
    given = settings.directives or {}
    chosen = without(given, directives.NOT_FOR_SLURM)
    if settings.nodes and settings.nodes != request.of(chosen).nodes:
        chosen["nodes"] = str(settings.nodes)
    asked = request.of(chosen)
    settings = settings._replace(nodes=asked.nodes)
    style = config.get("gpu_request", "gres")
    if settings.gpus is None and style != "none":
        settings = settings._replace(gpus=0)
    if (settings.gpus or 0, settings.gpu_type) != (asked.gpus or 0, asked.gpu_type):
        chosen = flags.merge(resources.gpus(settings.gpus, settings, style), directives.without_gpus(chosen))
        if not settings.gpus:
            chosen = without(chosen, ["cpus-per-gpu", "mem-per-gpu", "gpu-bind"])
    if settings.cpus and settings.cpus != asked.cpus:
        if settings.cpus % asked.tasks_per_node:
            tasks = formatting.count(asked.tasks_per_node, "task")
            raise GpuhopError(f"--cpus {settings.cpus} is for a whole node, and cannot be split among its {tasks}")
        chosen = directives.override(chosen, {"cpus-per-task": str(settings.cpus // asked.tasks_per_node)})
    if settings.mem and settings.mem != asked.mem:
        cpus = settings.cpus or asked.tasks_per_node
        memory = resources.memory(settings.mem, cpus, settings.gpus, config.get("mem_request", "mem"))
        chosen = directives.override(chosen, memory)
    if settings.time and settings.time != asked.time:
        chosen = {**without(chosen, ["time-min"]), **resources.time(settings.time)}
    for name, value in (("partition", settings.partition), ("account", settings.account), ("qos", settings.qos)):
        if value or name in config:
            chosen[name] = value or config[name]
    if settings.requeue:
        chosen = directives.override(chosen, {"requeue": None})
    if "singleton" in (chosen.get("dependency") or "") and "comment" in chosen:
        raise GpuhopError("--dependency=singleton needs Slurm's comment for the job's name. Add --sbatch=--comment=")
    warning = request.value(given, "signal", values.warning_signal)
    if warning:  # The runner passes it on, and so knows that the script was warned.
        chosen["signal"] = f"{'R' if warning.for_reservations else ''}B:{WARNING_SIGNAL[3:]}@{warning.seconds}"
    return chosen, settings


def for_shared_allocation(given: AnyDirectives, is_stage: bool) -> Directives:
    """Return the directives that still hold for a job that runs many elements, or for a stage."""
    dropped = [*directives.NOT_FOR_SLURM, *directives.IN_SETTINGS, "time-min"]
    if is_stage:
        dropped += ["mail-type", "mail-user"]
    return directives.without_gpus(without(given, dropped))


def array(given: AnyDirectives, indices: Sequence[int]) -> Directives:
    """Return the directive for those elements of the script's array."""
    whole = request.value(given, "array", values.array)
    assert whole
    if list(indices) == whole.indices:
        return {"array": given["array"]}
    listed = ",".join(formatting.ranges(indices))
    return {"array": f"{listed}%{whole.limit}" if whole.limit else listed}
