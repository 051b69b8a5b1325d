"""These functions connect to a Sandbox: a job's own, or a small one that only mounts the Volumes."""

import os
from typing import Any

from ...remote.jobdir.pod_spec import FIND_PYTHON
from ...remote.system.backoff import wait_until
from ...remote.system.commands import NoAnswer, run_command
from ...remote.system.errors import GpuhopError
from ...transport.rpc import Command
from ..pods.connection import NotSaved, PodConnection
from . import exec, sdk

STORAGE_POD_CORES, STORAGE_POD_MEGABYTES = 0.5, 1024
_STORAGE_POD_IMAGE = "python:3.12-slim"
_HEARTBEAT_TIMEOUT_SECONDS = 90
_TIMEOUT_SECONDS = 600.0
_WAIT_WHILE_IN_USE = """
import os, sys, time
heartbeat, timeout, started = sys.argv[1], float(sys.argv[2]), time.time()
while time.time() - (os.path.getmtime(heartbeat) if os.path.exists(heartbeat) else started) < timeout:
    time.sleep(1)
"""


def connector(sandbox_id: str) -> Command:
    """Return the connector that opens a shell in the Sandbox."""
    return Command(f"the Sandbox {sandbox_id}", [*exec.ARGV, "exec", sandbox_id])


def start_storage_pod(app: Any, volumes: dict[str, Any], root: str, longest_seconds: int) -> PodConnection:
    """Start a small Sandbox with these Volumes, and return a connection that ends it when it is closed."""
    name = f"gpuhop-helper-{os.urandom(4).hex()}"
    with sdk.calling() as modal:
        sandbox = modal.Sandbox.create(
            *(
                "sh",
                "-c",
                FIND_PYTHON,
                "gpuhop",
                "-c",
                _WAIT_WHILE_IN_USE,
                exec.HEARTBEAT_FILE,
                str(_HEARTBEAT_TIMEOUT_SECONDS),
            ),
            app=app,
            name=name,
            image=modal.Image.from_registry(_STORAGE_POD_IMAGE).entrypoint([]),
            timeout=longest_seconds,
            cpu=(STORAGE_POD_CORES, STORAGE_POD_CORES),
            memory=(STORAGE_POD_MEGABYTES, STORAGE_POD_MEGABYTES),
            volumes=volumes,
        )
        try:
            _await_start(sandbox)
        except BaseException:
            sandbox.terminate()
            raise
    return PodConnection(connector(sandbox.object_id), name, root, lambda: _commit(sandbox.object_id))


def _await_start(sandbox: Any) -> None:
    wait_until(lambda: sandbox.status().state.value not in sdk.WAITING, _TIMEOUT_SECONDS, 0.1, longest=5.0)
    status = sandbox.status()
    if status.termination_reason or status.state.value in sdk.WAITING:
        why = (status.termination_reason or status.state).value.replace("_", " ")
        raise GpuhopError(f"the Sandbox that was to reach the Volume did not start. Modal says: {why}")


def _commit(sandbox_id: str) -> None:
    """End the Sandbox, which makes Modal commit its Volumes. Raise NotSaved if that fails.

    This runs in a separate process, since at exit the SDK has already shut down.
    """
    try:
        done = run_command([*exec.ARGV, "end", sandbox_id], 2 * _HEARTBEAT_TIMEOUT_SECONDS, own_session=True)
        problem = done.err.strip()[-500:] if done.code else ""
    except NoAnswer:
        problem = "Modal does not answer"
    if problem:
        raise NotSaved(f"the Volume may lack what was written until {sandbox_id} ends by itself. {problem}")
