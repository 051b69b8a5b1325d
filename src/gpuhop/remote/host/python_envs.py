"""These endpoints find, list and remove the Python environments on a target."""

import contextlib
import os
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from ..jobdir import paths, starts
from ..jobdir.spec import read_job
from ..python_env import store, tools
from ..python_env.spec import EnvSpec
from ..system import files, login, wire
from ..system.errors import GpuhopError

_SETUP_SECONDS = 120.0


class Listed(NamedTuple):
    """This is one environment of a target. One that is not finished has no `built` and no `last_used`."""

    name: str
    built: Optional[store.Built]
    last_used: Optional[float]
    jobs: List[str]  # Those that have not ended, and need an environment of its content.


@wire.endpoint
def is_built(root: str, spec: EnvSpec, setup: Sequence[str], variables: Dict[str, str]) -> bool:
    """Tell whether a job on this machine would find its environment. Raise if it could not build it either.

    `setup` is the target's, and `variables` are those of -e, either of which may choose the Python.
    """
    with _after_setup(setup, variables) as has_worked:
        if not has_worked:  # The build shows why.
            return False
        python = tools.find_python(spec)
        if store.find(root, store.name_for(spec, python, "")):
            return True
        tools.check_can_build(spec, python)
        return False


@wire.endpoint
def has_optuna(job_python: str, workdir: Optional[str], setup: Sequence[str], variables: Dict[str, str]) -> bool:
    """Tell whether a job's Python has Optuna, after those commands. `workdir` is its folder, if that exists already."""
    from ..python_env import sampler

    former = os.getcwd()
    try:
        os.chdir(workdir if workdir and os.path.isdir(workdir) else "/")
        with _after_setup(setup, variables) as has_worked:
            return has_worked and bool(sampler.with_optuna(job_python))
    finally:
        os.chdir(former)


@contextlib.contextmanager
def _after_setup(setup: Sequence[str], variables: Dict[str, str]) -> Iterator[bool]:
    """Give this process, within the block, the environment that the commands leave. Yield whether they worked."""
    from ..runner.setup import environment_after

    login.adopt()
    former = dict(os.environ)
    env = environment_after(setup, {**former, **variables}, _SETUP_SECONDS)
    try:
        os.environ.clear()
        os.environ.update(env or former)
        yield env is not None
    finally:
        os.environ.clear()
        os.environ.update(former)


@wire.endpoint
def machines_built_for(root: str, digest: str, image: str) -> List[str]:
    """Return the architectures for which this content has been built in that image, with whatever Python."""
    links = [f"{store.folder_of(root)}/{name}" for name in store.names(root) if name.startswith(f"{digest}-")]
    records = {link: store.read_record(link) for link in links if os.path.exists(f"{link}/{store.RECORD}")}
    return [
        built.machine
        for link, built in records.items()
        if built.image == image and built.packages == store.packages_in(link)
    ]


@wire.endpoint
def list_all(root: str) -> List[Listed]:
    users = _live_jobs(root)
    found = []
    for name in store.names(root):
        link, jobs = f"{store.folder_of(root)}/{name}", users.get(name.partition("-")[0], [])
        if os.path.exists(f"{link}/{store.RECORD}"):
            found.append(Listed(name, store.read_record(link), os.path.getmtime(f"{link}/{store.RECORD}"), jobs))
        else:
            found.append(Listed(name, None, None, jobs))
    return found


@wire.endpoint
def remove(root: str, name: str) -> None:
    """Remove an environment, unless a job needs it or is building it."""

    def refuse() -> None:
        raise GpuhopError(f"the environment {name} is being built")

    with store.lock_of(root, name).held(on_wait=refuse):
        jobs = _live_jobs(root).get(name.partition("-")[0])
        if jobs:
            raise GpuhopError(f"job {jobs[0]} needs the environment {name}. Wait for it, or: gpuhop cancel {jobs[0]}")
        store.remove(root, name)


def _live_jobs(root: str) -> Dict[str, List[str]]:
    """Return the jobs that are not known to have ended, by the digest of their environment."""
    found: Dict[str, List[str]] = {}
    for name in sorted(filter(str.isalnum, files.list_folder(f"{root}/jobs"))):
        folder = f"{root}/jobs/{name}"
        with contextlib.suppress(GpuhopError, OSError):
            job = read_job(folder)
            digests = list(filter(None, [job.python_env, job.sampler_env]))
            if digests and not _has_ended(folder, job.shards, job.stages):
                for digest in digests:
                    found.setdefault(digest, []).append(name)
    return found


def _has_ended(folder: str, shards: int, stages: Sequence[str]) -> bool:
    """Tell whether the folder shows that the job's newest submission was cancelled, or has ended on every shard."""
    entries = [entry.partition(".")[0] for entry in files.list_folder(f"{folder}/{paths.SUBMISSIONS}")]
    newest = max((int(entry) for entry in entries if entry.isdigit()), default=0)
    summaries = [
        starts.read_optional(f"{folder}/{paths.summary(name)}")
        for name in paths.newest_starts(starts.list_starts(folder))
    ]
    if any(summary is None or not summary["ended"] for summary in summaries):
        return False
    if os.path.exists(f"{folder}/{paths.cancellation(newest)}"):
        return True
    begun = filter(starts.list_starts, (paths.stage(folder, stage) for stage in stages))
    if any(starts.outcome(stage) not in (None, "succeeded") for stage in begun):
        return True
    has_begun = any(starts.of_submission(folder, shard, newest) for shard in range(shards))
    return (
        has_begun and len(summaries) == shards and not any(summary and summary.get("requeue") for summary in summaries)
    )
