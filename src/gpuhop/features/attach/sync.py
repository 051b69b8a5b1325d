"""These functions send the project's current code to a running shell job, for `shell --sync`."""

import os
from collections.abc import Callable

from ...jobs.create import snapshot
from ...jobs.handle import JobHandle
from ...remote.attach import sync
from ...remote.jobdir import file_access, paths, snapshots
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError


def check(handle: JobHandle) -> None:
    """Refuse a job that --sync cannot update."""
    if not handle.job.keeps_edits:
        raise GpuhopError(
            f"--sync is for jobs of `gpuhop shell`. Job {handle.record.id} runs the code that it was submitted with"
        )
    if handle.job.snapshot and not os.path.isdir(handle.store.document(paths.MANIFEST)["root"]):
        raise GpuhopError(f"--sync: job {handle.record.id} was started from a project that is not on this machine")
    if not handle.job.snapshot and not handle.backend.kind.is_local:
        raise GpuhopError(f"--sync: job {handle.record.id} runs --in-place, and has no snapshot. Use `gpuhop cp`")


def send(handle: JobHandle, say: Callable[[str], None]) -> None:
    """Take a new snapshot of the project, and apply it to the running job and to its mirror, if it has one."""
    record, store = handle.record, handle.store
    if not handle.job.snapshot:
        say("the job works in the live folder, so there is nothing to send")
        return
    live = store.live()
    if live is None:
        raise GpuhopError(f"job {record.id} cannot be reached, so nothing was sent")
    former = handle.store.document(paths.MANIFEST)
    data = {path: to for path, to in former["links"].items() if to in handle.job.inputs}
    taken = snapshot.take(former["root"], data, record.target.settings.get("max_snapshot", snapshot.DEFAULT_LIMIT))
    hashes = [entry[0] for entry in taken.manifest["files"].values()]
    snapshot.send(taken, live.transport, live.path, live.call(snapshots.missing, hashes))
    done = live.call(sync.apply, taken.manifest)
    if store.is_mirror:
        snapshot.send(taken, store.transport, record.folder, store.call(snapshots.missing, hashes))
        store.transport.call(file_access.put, f"{record.folder}/{paths.MANIFEST}", files.pack(done.manifest))
    say(f"sent the current code: {formatting.count(done.changed, 'file')} changed")
    for path in done.set_aside:
        say(f"warning: a file had been edited in the job too. That version is now {path}")
