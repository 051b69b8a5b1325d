"""Learn something that only a pod can tell, through a small job without GPUs that leaves no trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...model.parsers import GpuRequest
from ...model.status import Status
from ...model.target import Target
from ...remote.system.errors import GpuhopError
from ...ui import confirm, output
from ..handle import JobHandle
from . import draft as submit

# Whatever the config says of real jobs.
_PLAIN = {"command": ["true"], "name": "errand", "gpus": GpuRequest(None, 0), "keep": [], "data": [], "no-check": False}


@contextlib.contextmanager
def run(target: Target, flags: dict[str, Any], yes: bool) -> Iterator[tuple[JobHandle, Status]]:
    flags = {**_PLAIN, "prepare": None, "smoke": None, "nodes": 1, "requeue": False, "on": target.name, **flags}
    if all(path.startswith("/") for path in flags["data"]):  # No snapshot is needed.
        flags.update({"in-place": True, "workdir": "/"})
    draft = submit.prepare("run", None, flags, lambda warning: None, is_probe=True)
    if draft.plan.rate:
        confirm.confirm(draft.planned, yes or draft.options.get("yes", False))
    output.say(f"asking a small pod on {target.name}")
    submit.submit(draft, output.say)
    handle = draft.handle
    try:
        *_, status = handle.watch(lambda event: None, lambda status: None)
        if status.state != "succeeded" and not handle.findings(status):
            raise GpuhopError(f"the pod on {target.name} ended as {status.state}: {status.reason}")
        yield handle, status
    finally:
        handle.cancel()
        handle.delete()
        handle.prune_code()
