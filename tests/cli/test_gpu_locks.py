"""Whatever is put into the lock folder, or taken from it, stalls no job and hands out no held GPU."""

import fcntl
import os
import shutil
import time

import pytest

from harness import until, uuid

pytestmark = [pytest.mark.runner, pytest.mark.slow]


@pytest.fixture
def lock(hop):
    """The lock file of this machine's one GPU."""
    hop.gpus(1)
    hop("run", "--", "true")
    (path,) = (hop.folder / "locks").iterdir()
    return path


def holder_of(client):
    job = client.start("run", "--", "sh", "-c", "echo holding; sleep 300")
    until(lambda: client("logs", job).stdout)
    return job


def waits_for(hop, holder):
    job = hop.start("run", "--", "true")
    until(lambda: (status := hop.status(job))["state"] != "queued" or "held by" in status["reason"])
    assert f"held by gpuhop job {holder}" in (hop.status(job)["reason"] or "")
    return job


@pytest.mark.parametrize("by_a_release", [False, True])
@pytest.mark.parametrize("removed", ["file", "folder"])
def test_a_gpu_stays_held_when_its_lock_is_removed(hop, old, lock, by_a_release, removed):
    holder = holder_of(old if by_a_release else hop)
    earlier = waits_for(hop, holder)
    lock.unlink() if removed == "file" else shutil.rmtree(lock.parent)
    later = waits_for(hop, holder)
    hop("cancel", holder)
    hop("wait", earlier)
    hop("wait", later)


@pytest.mark.parametrize("change", [lambda path: os.link(path, f"{path}.too"), lambda path: os.truncate(path, 1 << 20)])
def test_a_gpu_stays_held_by_a_released_runner_when_its_lock_is_changed(hop, old, lock, change):
    holder = holder_of(old)
    change(lock)
    waits_for(hop, holder)


def test_a_released_runner_waits_for_todays(hop, old, lock):
    waits_for(old, holder_of(hop))


@pytest.mark.parametrize(
    "make",
    [
        os.mkfifo,
        os.mkdir,
        lambda path: os.symlink("victim", path),
        lambda path: os.link(path.with_name("victim"), path),
    ],
)
def test_something_else_in_place_of_a_lock_or_a_ticket(hop, lock, make):
    victim = lock.with_name("victim")
    victim.write_text("untouched")
    lock.unlink()
    make(lock)
    make(lock.with_suffix(".waits.0.other"))
    waits_for(hop, holder_of(hop))
    assert victim.read_text() == "untouched"


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_a_lock_that_no_job_holds(hop, lock, kind):
    with lock.open() as file:
        fcntl.flock(file, kind)
        hop("run", "--", "true")


@pytest.mark.parametrize("content", ['{"keys": 1, "least": "x"}', "[" * 5000, '{"keys": ["KEY"], "least": 1}'])
def test_a_ticket_that_is_no_jobs(hop, lock, content):
    entry = lock.with_suffix(".waits.0.other")
    entry.write_text(content.replace("KEY", uuid(0)))
    os.utime(entry, (time.time() + 86400,) * 2)
    hop("run", "--", "true")
    entry.write_text(content.replace("KEY", uuid(0)))
    job = hop.start("run", "--", "true")
    until(lambda: entry.touch() or hop.status(job)["state"] == "succeeded")
