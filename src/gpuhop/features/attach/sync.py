"""`shell --sync`: send a shell job today's code."""

import os
from collections.abc import Callable

from ...jobs.create import snapshot
from ...jobs.handle import JobHandle
from ...remote.attach import sync
from ...remote.host import file_access
from ...remote.jobdir import paths
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError


def check(handle: JobHandle) -> None:
    if not handle.job.keeps_edits:
        raise GpuhopError(
            f"--sync is for jobs of `gpuhop shell`. Job {handle.record.id} runs the code that it was submitted with"
        )
    if handle.job.snapshot and not os.path.isdir(handle.folder.document(paths.MANIFEST)["root"]):
        raise GpuhopError(f"--sync: job {handle.record.id} was started from a project that is not on this machine")
    if not handle.job.snapshot and handle.record.target.kind != "local":
        raise GpuhopError(f"--sync: job {handle.record.id} runs --in-place, and has no snapshot. Use `gpuhop cp`")


def send(handle: JobHandle, say: Callable[[str], None]) -> None:
    record, backend = handle.record, handle.backend
    if not handle.job.snapshot:
        say("the job works in the live folder, so there is nothing to send")
        return
    way_in = backend.enter(record)
    if way_in is None:
        raise GpuhopError(f"job {record.id} cannot be reached, so nothing was sent")
    former = handle.folder.document(paths.MANIFEST)
    data = {path: to for path, to in former["links"].items() if to in handle.job.inputs}
    taken = snapshot.take(former["root"], data, record.target.settings.get("max_snapshot", snapshot.DEFAULT_LIMIT))
    snapshot.send(taken, *way_in)
    done = way_in[0].call(sync.apply, way_in[1], taken.manifest)
    if backend.is_mirrored:
        snapshot.send(taken, backend.transport, record.folder)
        backend.transport.call(file_access.put, f"{record.folder}/{paths.MANIFEST}", files.pack(done["manifest"]))
    say(f"sent today's code: {formatting.count(done['changed'], 'file')} changed")
    for path in done["set_aside"]:
        say(f"warning: a file had been edited in the job too. That version is now {path}")
