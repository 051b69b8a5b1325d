"""A probe job is a small job without GPUs that finds out what only a pod or a node can tell, and is then deleted."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...model.log import log
from ...model.parsers import GpuRequest
from ...model.status import Status
from ...model.target import Target
from ...remote.system.errors import GpuhopError
from ..handle import JobHandle
from ..submit import Confirm, submit
from .draft import create_draft

# These override what the config sets for real jobs.
_PROBE_OPTIONS = {
    "command": ["true"],
    "name": "probe",
    "gpus": GpuRequest(None, 0),
    "keep": [],
    "data": [],
    "no-check": False,
    "prepare": None,
    "smoke": None,
    "python-env": None,
    "nodes": 1,
    "requeue": False,
    "after": [],
    "notify": None,
    "on-end": None,
}


@contextlib.contextmanager
def run(target: Target, flags: dict[str, Any], yes: bool, confirm: Confirm) -> Iterator[tuple[JobHandle, Status]]:
    """Run a probe job in a pod, yield its handle and its last status, and then delete it."""
    with submitted(target, {**flags, "yes": True} if yes else flags, confirm) as handle:
        log.info(f"asking a small pod on {target.name}")
        status = handle.wait()
        if status.state != "succeeded" and not handle.findings(status):
            raise GpuhopError(f"the pod on {target.name} ended as {status.state}: {status.reason}")
        yield handle, status


@contextlib.contextmanager
def submitted(target: Target, flags: dict[str, Any], confirm: Confirm) -> Iterator[JobHandle]:
    """Submit a probe job, yield its handle, and then cancel and delete it."""
    flags = {**_PROBE_OPTIONS, "on": target.name, **flags}
    if all(path.startswith("/") for path in flags["data"]):  # No snapshot is needed.
        flags.update({"in-place": True, "workdir": "/"})
    handle = submit(create_draft("run", None, flags, lambda warning: None, is_probe=True), confirm, announce=False)
    try:
        yield handle
    finally:
        handle.cancel()
        handle.delete_files()
        handle.prune_code()
