"""These functions get the environment of a job, of a target, or from a saved report."""

import os

from ... import backends
from ...config import text_files
from ...jobs.create import commit
from ...jobs.handle import JobHandle
from ...model.target import Target
from ...remote.host import preflight
from ...remote.jobdir import paths
from ...remote.system.errors import GpuhopError
from . import environment_diff
from .environment_diff import Environment

_LARGEST_REPORT = 4 << 20


def of_job(handle: JobHandle) -> Environment:
    """Return the environment that the job recorded last or, failing that, one that a stage of it recorded."""
    status = handle.status()
    candidates = [(handle, status), *((handle.stages[stage.record.name], stage) for stage in reversed(status.stages))]
    for candidate, candidate_status in candidates:
        for start in reversed(candidate_status.starts):
            if b"".join(candidate.store.chunks(paths.environment(start), -1)):
                image = candidate.settings(candidate_status).image or candidate.settings(candidate_status).pod_image
                return environment_diff.from_probe(
                    candidate.store.document(paths.environment(start)), image, handle.job.source
                )
    if not status.has_ended:
        raise GpuhopError(
            f"job {handle.record.id} has not recorded its environment yet. It does once its setup has run"
        )
    return environment_diff.from_probe({}, handle.settings(status).image, handle.job.source)


def of_machine(target: Target) -> Environment:
    """Return the target's environment, as a job without an image or a --setup of its own would find it."""
    find_commit = commit.start_query(os.getcwd())
    probe = backends.connect(target).transport.call(preflight.describe, target.settings.get("setup", []))
    return environment_diff.from_probe(probe or {}, None, find_commit())


def of_file(path: str) -> Environment:
    """Parse a saved report. The path `-` means standard input."""
    if path != "-" and os.path.getsize(path) > _LARGEST_REPORT:
        raise GpuhopError(f"{path} is too large to be a report of an environment")
    found = environment_diff.parse(b"".join(text_files.clean_chunks(path)).decode(errors="replace"))
    if found is None:
        raise GpuhopError(f"{path} holds no report of `gpuhop env` or of `python -m torch.utils.collect_env`")
    return found
