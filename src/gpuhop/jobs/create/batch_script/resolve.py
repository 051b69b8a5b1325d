"""This module merges a script's directives with the config and the options, for one target."""

import contextlib
import os
import re
from typing import Any, NamedTuple

from ....backends import kinds
from ....backends.base import Backend
from ....model import parsers
from ....model.capabilities import Can
from ....model.options import OPTIONS, Options, overlay
from ....model.parsers import GpuRequest
from ....model.target import Kind, Target
from ....remote.batch_script import directives, request, values
from ....remote.batch_script.directives import AnyDirectives
from ....remote.batch_script.options import as_flags
from ....remote.jobdir.batch_script import BatchScript
from ....remote.system import formatting
from ....remote.system.errors import GpuhopError
from ...plan import Warn
from .. import workspace
from ..workspace import Workspace
from .read import Script, checked, typed_directives

PACKING_OPTIONS = ("jobs", "per-gpu", "slots", "gpus-per-task")

_OF_GPUS = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES")
_OF_IMAGE = ("container-image", "environment", "container-mounts")
# The directives that have an effect on any target.
_ALWAYS_HONOURED = {
    *("job-name", "output", "error", "input", "open-mode", "chdir", "export", "signal", "array", "time", "nodes"),
    *("cpus-per-task", "ntasks", "ntasks-per-node", "ntasks-per-gpu"),
    *directives.REQUEUE_FLAGS,
}
_OF_RESOURCES = {*directives.MEMORY_FLAGS, *directives.CPU_FLAGS}


class Resolved(NamedTuple):
    """This is a script's job on one target. The script's directives now include those of the config."""

    script: Script
    target: Target
    options: Options
    has_own_allocation: bool

    def choose_workspace(self, backend: Backend, setup: list[str], warn: Warn) -> Workspace:
        """Return the job's workspace. A dry run goes on without a --chdir that does not exist, as sbatch would."""
        named = [*self.script.arguments, *setup]
        try:
            return workspace.choose(backend, self.options, named, warn)
        except GpuhopError as error:
            if not (self.options.get("dry-run") and "chdir" in self.script.directives):
                raise
            warn(f"this would stop the job: {error}")
            return workspace.choose(backend, {**self.options, "workdir": "."}, named, warn)

    def record(self, place: Workspace) -> BatchScript:
        """Return what the runner must know of the script."""
        given, here = self.script.directives, os.path.realpath(".")
        submit_folder = place.workdir
        if "chdir" in given and self.options.get("workdir") == given["chdir"]:
            submit_folder = os.path.relpath(here, place.snapshot.root) if place.snapshot else here
            submit_folder = here if submit_folder.startswith("..") else submit_folder
        export = request.value(given, "export", values.export)
        clears = bool(export and not export.inherits_all and kinds.of(self.target).is_local)
        name = self.options.get("name") or given.get("job-name") or self.script.file_name
        return BatchScript(name, submit_folder, self.has_own_allocation, clears)


def resolve(script: Script, target: Target, configured: Options, flags: Options, warn: Warn) -> Resolved:
    """Return the job's options: the flags override the directives, which override the config."""
    if script.kind == "run" and (wrong := [name for name in flags if name in _of_sweeps_alone()]):
        raise GpuhopError(f"--{wrong[0]} is for an array, and {script.path} has no --array")
    kind = kinds.of(target)
    is_slurm = Can.SBATCH in kind.capabilities
    configured = {
        name: value for name, value in configured.items() if name in OPTIONS and "sbatch" in OPTIONS[name].commands
    }
    raw = typed_directives([*target.settings.get("sbatch_args", []), *configured.pop("sbatch", [])])
    raw = directives.without(raw, [name for name in ("partition", "account", "qos", "time") if name in configured])
    script = script._replace(directives=checked(directives.override(raw, script.directives)))
    from_script = _options_of(script.directives, kind)
    merged = overlay(
        {name: value for name, value in configured.items() if name not in from_script}, _given(from_script)
    )
    if export := request.value(script.directives, "export", values.export):
        merged = overlay(merged, {"env": [pair for pair in export.assigned.items() if not _OF_GPUS.fullmatch(pair[0])]})
    merged = overlay(merged, {name: value for name, value in flags.items() if name != "sbatch"})
    has_own_allocation = is_slurm and not merged.keys() & PACKING_OPTIONS
    if is_slurm and (cluster := script.directives.get("clusters")):
        target = target._replace(settings={**target.settings, "cluster": _parsed("clusters", parsers.cluster, cluster)})
    if not has_own_allocation or "image" in merged:
        _check_one_machine(merged.pop("nodes", 1), target, is_slurm, "image" in merged)
        script = script._replace(directives=_for_one_node(script.directives))
    if not is_slurm:
        _report_unused(script.directives, target, warn)
        if "gpus" not in merged and not merged.keys() & {"per-gpu", "gpus-per-task", "slots"}:
            warn(f"{script.path} asks for no GPU, so it gets none. For one, add -g 1")
            merged["gpus"] = GpuRequest(None, 0)
    if merged.get("image"):
        script = script._replace(directives=_without_image(script.directives))
    _warn_of_inherited(script.directives, target, merged, warn)
    return Resolved(script, target, merged, has_own_allocation)


def _of_sweeps_alone() -> list[str]:
    return [name for name, option in OPTIONS.items() if "sweep" in option.commands and "run" not in option.commands]


def _options_of(given: AnyDirectives, kind: Kind) -> dict[str, Any]:
    """Return the options that the directives stand for. With None, a directive only keeps the config's value out."""
    asked = request.of(given)
    found: dict[str, Any] = {}
    if given.get("job-name"):
        found["name"] = None
        with contextlib.suppress(ValueError):  # Slurm takes any name.
            found["name"] = parsers.job_name(given["job-name"] or "")
    if "time" in given:
        found["time"] = asked.time
    if asked.gpus is not None:
        found["gpus"] = GpuRequest(asked.gpu_type, asked.gpus)
    if "nodes" in given or asked.nodes > 1:
        found["nodes"] = asked.nodes
    if Can.RESOURCES in kind.capabilities:
        found.update({"cpus": asked.cpus} if given.keys() & directives.CPU_FLAGS else {})
        found.update({"mem": asked.mem} if given.keys() & directives.MEMORY_FLAGS else {})
    if Can.PARTITIONS in kind.capabilities:
        found.update({name: given[name] for name in ("partition", "account", "qos") if name in given})
    if "no-requeue" in given:
        found.update({"requeue": None, "max-requeues": None})
    if "chdir" in given:
        found["workdir"] = given["chdir"]
    if image := given.get("container-image") or given.get("environment"):
        found["image"] = image.replace("#", "/", 1)
        mounts = filter(None, (given.get("container-mounts") or "").split(","))
        found["mount"] = [_parsed("container-mounts", parsers.mount, mount) for mount in mounts] or None
    return found


def _given(from_script: Options) -> Options:
    return {name: value for name, value in from_script.items() if value is not None}


def _parsed(name: str, parse: Any, text: str) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise GpuhopError(f"the directive --{name}: {error}") from None


def _check_one_machine(nodes: int, target: Target, is_slurm: bool, has_image: bool) -> None:
    if nodes == 1:
        return
    if not is_slurm:
        why, remedy = f"on {target.name} it has one machine", "Use --on with a slurm target"
    elif has_image:
        why, remedy = "in an image its srun reaches no other", "Have its srun start the container"
    else:
        why, remedy = "a packed element has a part of one", "Leave out --jobs and --per-gpu"
    raise GpuhopError(
        f"the script asks for {formatting.count(nodes, 'node')} (--nodes), and {why}. "
        f"{remedy}, or add --nodes 1 to run it on one"
    )


def _for_one_node(given: AnyDirectives) -> directives.Directives:
    """Return the directives for one node's share of the job, after --nodes 1 has overridden the script's."""
    asked = request.of(given)
    if asked.nodes == 1:
        return dict(given)
    kept = directives.without(given, ["nodelist", "ntasks", "gpus"])
    if "ntasks" in given:
        kept["ntasks-per-node"] = str(asked.tasks_per_node)
    if "gpus" in given:
        kept["gpus-per-node"] = ":".join(filter(None, [asked.gpu_type, str(asked.gpus)]))
    return {**kept, "nodes": "1"}


def _without_image(given: AnyDirectives) -> directives.Directives:
    """Return the directives without those for Pyxis, which would put the runner itself in the image."""
    return {name: value for name, value in given.items() if name not in _OF_IMAGE and "container-" not in name}


def _report_unused(given: AnyDirectives, target: Target, warn: Warn) -> None:
    """List the directives that mean nothing without Slurm, and refuse one that the result may depend on."""
    if "dependency" in given:
        raise GpuhopError(
            f"the directive --dependency={given['dependency']} names Slurm's jobs, and {target.name} has no Slurm. "
            "To go on without it, add --sbatch=--dependency= and, to wait for a job of gpuhop's, --after JOB"
        )
    honoured = {*_ALWAYS_HONOURED, *_OF_IMAGE, *(_OF_RESOURCES if kinds.of(target).has_queue else ())}
    if unused := directives.without(directives.without_gpus(given), honoured):
        warn(f"on {target.name} these directives mean nothing: {' '.join(as_flags(unused))}")


def _warn_of_inherited(given: AnyDirectives, target: Target, options: Options, warn: Warn) -> None:
    """Warn if --export names a variable of this shell, which does not travel to the target."""
    export = request.value(given, "export", values.export)
    if export and not kinds.of(target).is_local:
        passed = [*dict(options.get("env", [])), *options.get("secret", []), "PATH", "HOME", "USER"]
        if names := [name for name in export.inherited if name in os.environ and name not in passed]:
            warn(f"--export names {names[0]}, which comes from your login on {target.name}. For its value here, use -e")
