"""This module checks that a first job can run on a target."""

import contextlib
import functools
import shlex
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import backends
from ..backends.base import Backend, CheckFailed, HealthCheck
from ..jobs.create import probe_job
from ..jobs.handle import JobHandle
from ..jobs.launch import SubmissionUnconfirmed
from ..jobs.logs import last_lines
from ..model.log import log
from ..model.parsers import GpuRequest, show_size
from ..model.status import Status
from ..model.target import Target
from ..remote.containers.runtime_commands import SRUN_PLUGINS
from ..remote.host import discovery, preflight
from ..remote.jobdir import paths
from ..remote.system.errors import GpuhopError, explain

_QUEUE_SECONDS = 60.0
_TRIAL_SECONDS = 300.0
_FIX_SETUP = "Fix the target's `setup`"
_FIX_RUNTIME = "Set `container` to a runtime that is there, or load it in `setup`"
_FIX_TOOLKIT = {
    "docker": "Have the administrator install nvidia-container-toolkit and restart Docker, or use Apptainer",
    "podman": "Have the administrator install nvidia-container-toolkit and run `nvidia-ctk cdi generate "
    "--output=/etc/cdi/nvidia.yaml`, or use Apptainer",
}


class Step(NamedTuple):
    """A `Step` is the result of one health check of a target."""

    name: str
    ok: bool
    detail: str
    fix: str | None = None


def check(target: Target) -> Iterator[Step]:
    """Run the target's health checks, from login to an accepted request, and yield each result.

    It stops after a failed check that the others depend on.
    """
    backend = backends.connect(target)
    host_checks = [] if backend.kind.is_mirrored else _of_host(backend)
    if backend.kind.scheduler:  # Its setup is tried in a job, which the scheduler must first be known to take.
        health_checks = host_checks + backend.health_checks() + _of_nodes(backend)
    else:
        health_checks = host_checks + _of_software(backend) + backend.health_checks()
    for health_check in health_checks:
        step = _step(health_check.name, health_check.run, health_check.fix)
        yield step
        if health_check.is_required and not step.ok:
            return


def _of_host(backend: Backend) -> list[HealthCheck]:
    """Return the health checks of a target's machine: login, root folder and quota."""
    call, settings = backend.transport.call, backend.target.settings

    def check_root() -> str:
        root = backend.transport.root()
        return f"{root} is writable, with {show_size(call(discovery.check_root, root))} free"

    def check_quota() -> str:
        for finding in call(preflight.quota, settings["quota"]):
            raise GpuhopError(finding.message)
        return "it shows no excess"

    health_checks = [HealthCheck("login and Python", lambda: call(discovery.describe_python), is_required=True)]
    if "quota" in settings:
        fix = "If the command fails, fix `quota`. For room, try `gpuhop rm --older-than 7d`, or set `root` elsewhere"
        health_checks.append(HealthCheck("quota", check_quota, fix))
    fix = "In your config, set `root` to a folder that you can write to and that has room"
    return [*health_checks, HealthCheck("root", check_root, fix, is_required=True)]


def _of_software(backend: Backend) -> list[HealthCheck]:
    """Return the health checks that run the target's setup and find its container runtime, on its own machine."""
    call, settings = backend.transport.call, backend.target.settings
    setup, runtime = settings.get("setup", []), settings.get("container", "")

    def check_runtime() -> str:
        try:
            return call(discovery.check_runtime, setup, runtime)
        except discovery.NoToolkit as error:
            raise CheckFailed(str(error), _FIX_TOOLKIT[runtime]) from None

    health_checks = []
    if setup and not backend.kind.runs_pods:
        health_checks.append(HealthCheck("setup", lambda: call(discovery.check_setup, setup), _FIX_SETUP))
    if runtime:
        health_checks.append(HealthCheck("container", check_runtime, _FIX_RUNTIME))
    return health_checks


def _of_nodes(backend: Backend) -> list[HealthCheck]:
    """Return the checks of `_of_software` for a cluster, whose nodes may differ from its login node."""
    runtime, step_flags = backend.target.settings.get("container"), backend.target.settings.get("srun_args", [])

    def in_a_job(on_login_node: HealthCheck) -> str:
        is_runtime = on_login_node.name == "container"
        result = _step(on_login_node.name, on_login_node.run, on_login_node.fix)
        if not is_runtime or not (result.ok or runtime in SRUN_PLUGINS):
            names = "apptainer singularity" if runtime == "apptainer" else runtime
            find = f'for name in {names}; do command -v $name && exit; done; echo "{runtime} was not found"; exit 1'
            obstacle = _try_job(backend.target, ["sh", "-c", find] if is_runtime else ["true"])
            if obstacle is None:
                return f"{runtime}, on the nodes only, so a job pulls its own image" if is_runtime else "runs in a job"
            result = result._replace(detail=f"{result.detail} on the login node. No job tried it: {obstacle}")
        if not result.ok:
            raise CheckFailed(result.detail, result.fix)
        return result.detail

    def check_step_flags() -> str:
        obstacle = _try_job(backend.target, ["sh", "-c", shlex.join(["srun", *step_flags, "true"])])
        return "srun takes them" if obstacle is None else f"no job tried them: {obstacle}"

    # Every later job would fail in the same setup.
    health_checks = [
        each._replace(run=functools.partial(in_a_job, each), is_required=each.name == "setup")
        for each in _of_software(backend)
    ]
    if step_flags:
        health_checks.append(HealthCheck("srun_args", check_step_flags, "Fix the target's `srun_args`"))
    return health_checks


def _try_job(target: Target, command: list[str]) -> str | None:
    """Run a command after the target's setup, in a small job. Raise if it fails, and return why it could not start."""
    flags = {"command": command, "time": _TRIAL_SECONDS, "setup": [], "secret": [], "no-check": True}
    flags.update(dict.fromkeys(("image", "cpus", "mem")))
    with contextlib.ExitStack() as stack:
        refusal = None
        for gpus in (0, 1):  # Some partitions take only jobs with GPUs.
            try:
                handle = stack.enter_context(
                    probe_job.submitted(target, {**flags, "gpus": GpuRequest(None, gpus)}, lambda planned, yes: None)
                )
                break
            except SubmissionUnconfirmed:
                raise
            except GpuhopError as error:
                refusal = error
        else:
            return " ".join(str(refusal).splitlines())
        log.info(f"trying a small job on {target.name}, if one starts within {_QUEUE_SECONDS:g} s")
        give_up = time.monotonic() + _QUEUE_SECONDS
        for status in handle.watch():
            if status.state in ("queued", "unknown") and time.monotonic() > give_up:
                return f"it was still {status.state}: {status.reason}"
        if status.state != "succeeded":
            raise GpuhopError("\n".join([f"in a job: {status.reason}", *_last_output(handle, status)]))
    return None


def _last_output(handle: JobHandle, status: Status) -> list[str]:
    logs = [paths.setup_log(start, 0) for start in status.starts] + [paths.task_log(0, 0)]
    return [line for lines in last_lines(handle.store, logs, 5) for line in lines]


def _step(name: str, run_check: Callable[[], str], fix: str | None) -> Step:
    """Run one health check, and turn its error into a failed step."""
    try:
        return Step(name, True, run_check())
    except CheckFailed as error:
        return Step(name, False, str(error), error.fix or fix)
    except GpuhopError as error:
        return Step(name, False, str(error), fix)
    except OSError as error:
        return Step(name, False, explain(error), fix)
