"""Stored code, fetched files and recorded successes survive damage and other commands."""

import json
import re
import signal
from pathlib import Path

import pytest

from harness import until

pytestmark = [pytest.mark.runner, pytest.mark.slow]

# Holds the command until the file `go` appears: before it first calls the function that PAUSE_AT names, or removes a blob.
PAUSES = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def pause():
    sys.setprofile(None)
    open("paused", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
def at_call(frame, event, argument):
    if event == "call" and f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".endswith(wanted):
        pause()
def at_removal(event, arguments):
    if event == "os.remove" and "/blobs/" in str(arguments[0]):
        pause()
wanted = os.environ.pop("PAUSE_AT", None)
if wanted == "a blob's removal":
    sys.addaudithook(at_removal)
elif wanted:
    sys.setprofile(at_call)
"""
INTERRUPTS_THE_RUNNERS_START = """
import sys
def hook(event, arguments):
    if event == "subprocess.Popen" and "--detach" in arguments[1]:
        raise KeyboardInterrupt
sys.addaudithook(hook)
"""
WRITES = ["--", "sh", "-c", "echo attempt $GPUHOP_ATTEMPT >> $GPUHOP_OUT/model; exit 1"]


def paused(hop, function, *args):
    """Start the command, and return a function that lets it go on and gives its exit code."""
    hop.write("hook/sitecustomize.py", PAUSES)
    process = hop.popen(*args, env={"PYTHONPATH": str(hop.cwd / "hook"), "PAUSE_AT": function})
    until(lambda: (hop.cwd / "paused").exists() or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()

    def finish(interrupt=False):
        process.send_signal(signal.SIGINT) if interrupt else hop.write("go", "")
        assert b"Traceback" not in process.communicate()[1]
        return process.returncode

    return finish


def blobs(hop):
    return list(hop.home.glob("blobs/*"))


@pytest.mark.parametrize("damage", [b"", b"echo wrong\n", b"echo right\necho right\n"])
def test_a_damaged_blob_is_sent_again(hop, damage):
    hop.write("go.sh", "echo right\n")
    hop("run", "--snapshot", "--", "sh", "go.sh")
    (blob,) = blobs(hop)
    blob.write_bytes(damage)
    assert hop("run", "--snapshot", "--", "sh", "go.sh").stdout == "right\n"


def test_a_blob_that_is_damaged_after_it_was_sent_is_not_run(hop):
    hop.write("go.sh", "echo right\n")
    finish = paused(hop, "submissions.claim", "run", "-d", "--snapshot", "--", "sh", "go.sh")
    for blob in blobs(hop):
        blob.write_bytes(blob.read_bytes().replace(b"right", b"wrong"))
    finish()
    assert "the stored copy of go.sh is damaged" in hop.json("wait", code=1)["reason"]


def test_rm_does_not_prune_what_a_new_job_has_just_found_stored(hop):
    hop.write("go.sh", "echo right\n")
    first = hop.json("run", "--snapshot", "--", "sh", "go.sh")["id"]
    (blob,) = blobs(hop)
    finish = paused(hop, "a blob's removal", "rm", first)
    second = hop.popen("run", "--snapshot", "--", "cat", "go.sh")
    until(lambda: second.poll() is not None or re.search(rf"-> FLOCK.* {second.pid} ", Path("/proc/locks").read_text()))
    assert finish() == 0
    assert (second.communicate()[0], blob.exists()) == (b"echo right\n", True)


@pytest.mark.parametrize("function", ["submit._upload", "submissions.claim", "machine.start"])
def test_cancel_during_a_submit_runs_nothing_afterwards(hop, function):
    finish = paused(hop, function, "run", "-d", "--name", "late", "--", "sleep", 300)
    cancel = hop.popen("cancel", "late")
    until(lambda: cancel.poll() is not None or list(hop.home.glob("jobs/*/submissions/*.cancel")))
    finish()
    if cancel.wait() == 0:
        assert hop.json("wait", "late", code=None)["state"] == "cancelled"
    else:
        assert function == "submit._upload"  # It had no folder yet.


@pytest.mark.parametrize("function", ["records.save", "launch.launch", "submissions.claim", "starts.of_submission"])
def test_ctrl_c_during_a_submit_ends_the_command_and_the_job(hop, function):
    assert paused(hop, function, "run", "--", "sleep", 300)(interrupt=True) in (1, 130)
    assert {job["state"] for job in hop.json("ls")} <= {"cancelled"}


def test_ctrl_c_just_after_the_claim_does_not_wait_for_itself(hop):
    hop.write("late/sitecustomize.py", INTERRUPTS_THE_RUNNERS_START)
    assert hop.json("run", "--", "true", env={"PYTHONPATH": "late"}, code=1, timeout=60)["state"] == "cancelled"


@pytest.mark.parametrize("command", [["resume", "-d"], ["rm", "-y"]])
@pytest.mark.parametrize("function", ["submissions.claim", "machine.start"])
def test_a_job_that_is_being_submitted_is_neither_resumed_nor_removed(hop, command, function):
    finish = paused(hop, function, "run", "-d", "--name", "late", "--", "sh", "-c", "echo once >> ran")
    assert hop.status("late")["state"] == "queued"
    hop(*command, "late", code=2)
    assert finish() == 0
    hop("wait", "late")
    assert hop.lines("ran") == ["once"]


def test_rm_spares_a_job_that_is_resumed_under_its_hands(hop):
    job = hop.json("run", "--", "sh", "-c", "[ $GPUHOP_ATTEMPT = 1 ] && sleep 300", code=1)["id"]
    finish = paused(hop, "file_access.remove_job", "rm", "-y", job)
    hop("resume", "-d", job)
    assert finish() == 2
    assert hop.json("cancel", job)["state"] == "cancelled"


def test_cancel_and_rm_try_each_job(hop):
    broken, sound = (hop.start("run", "--", "sleep", 300) for _ in range(2))
    (hop.home / "jobs" / broken / "job.json").write_text("{")
    said = hop("cancel", "nosuch", broken, sound, code=2).stderr
    assert all(words in said for words in ("nosuch", broken, f"job {sound} is cancelled"))
    running = hop.start("run", "--", "sleep", 300)
    assert hop.json("rm", "nosuch", running, sound, code=2) == {"removed": [sound]}


@pytest.mark.parametrize("then", ["resume", "cancel"])
def test_a_run_whose_success_is_in_the_journal_does_not_run_again(hop, then):
    job = hop.json("run", "--", "sh", "-c", "echo once >> ran")
    summary = Path(job["folder"], "starts/0.1/summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"state": "running", "ended": None}))
    hop(then, job["id"])
    assert hop.json("resume", job["id"])["state"] == "succeeded"
    assert hop.lines("ran") == ["once"]


@pytest.mark.parametrize("by_a_release", [False, True])
def test_resume_and_rm_leave_a_fetched_file_alone(hop, old, by_a_release):
    job = (old if by_a_release else hop).json("run", *WRITES, code=1)["id"]
    (fetched,) = hop.cwd.glob(f"gpuhop-out/{job}/**/model")
    best = fetched.rename(hop.cwd / "best")
    hop("resume", job, code=1)
    hop("rm", "-y", job)
    assert (best.read_text(), fetched.read_text()) == ("attempt 0\n", "attempt 0\nattempt 1\n")


def test_an_edit_to_a_fetched_file_is_kept_and_does_not_reach_the_job(hop):
    job = hop.json("run", *WRITES, code=1)["id"]
    (fetched,) = hop.cwd.glob(f"gpuhop-out/{job}/**/model")
    fetched.write_text("mine\n")
    hop("wait", job, code=1)
    assert fetched.read_text() == "mine\n"
    assert "model.edited-1" in hop("resume", job, code=1).stderr
    assert (Path(f"{fetched}.edited-1").read_text(), fetched.read_text()) == ("mine\n", "attempt 0\nattempt 1\n")


@pytest.mark.parametrize(
    "call",
    [
        "gpuhop.run(['touch', 'model'], keep=['model']).wait(check=True)",
        "list(gpuhop.map(lambda name: open(name, 'w').close(), ['model'], keep=['model']))",
    ],
)
def test_python_fails_where_the_command_does_when_kept_files_do_not_arrive(hop, call):
    hop.write("gpuhop-out", "a file in the way")
    hop("run", "--snapshot", "--keep", "model", "--", "touch", "model", code=1)
    assert "JobFailed" in hop.python(call.replace("keep=", "snapshot=True, keep="), code=1).stderr


def test_resume_refuses_a_setting_that_the_jobs_runner_would_drop(hop):
    job = hop.json("run", "--", "false", code=1)
    path = Path(job["folder"], "job.json")
    stored = json.loads(path.read_text())
    stored["runner_settings"].remove("share")
    path.write_text(json.dumps(stored))
    assert "lacks --share" in hop.refused("resume", job["id"], "--share")
    hop("resume", job["id"], code=1)
