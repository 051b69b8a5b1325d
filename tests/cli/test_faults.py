import collections
import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from harness import BIN, is_alive, until, uuid

pytestmark = [pytest.mark.runner, pytest.mark.slow]


def start_folder(hop):
    return sorted(Path(hop.status()["folder"]).glob("starts/0.*"))[-1]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_retries_keep_each_log_and_the_output_folder(hop):
    script = "echo try $GPUHOP_ATTEMPT; echo >> $GPUHOP_OUT/n; [ $(wc -l < $GPUHOP_OUT/n) = {tries} ]"
    hop("sweep", "--retries", "2", "-p", "tries=1,3,4", "--", "bash", "-c", script, code=1)
    assert [(t["state"], t["attempts"]) for t in hop.tasks()] == [("succeeded", 1), ("succeeded", 3), ("failed", 3)]
    hop("resume", "bash")
    assert [hop("logs", "--task", 2, "--attempt", n).stdout for n in range(4)] == [f"try {n}\n" for n in range(4)]


def test_a_task_that_exits_0_when_told_to_stop_has_not_succeeded(hop):
    script = "trap 'echo saved; exit 0' TERM; sleep {s} & wait"
    status = hop.json("sweep", "--task-time", "2s", "-p", "s=0,300", "--", "bash", "-c", script, code=1)
    assert (status["state"], [task["state"] for task in hop.tasks()]) == ("failed", ["succeeded", "timeout"])
    assert hop.outputs() == [["saved"]]
    status = hop.json("run", "-t", "2s", "--", "bash", "-c", script.format(s=300), code=1)
    assert (status["state"], status["exit_code"], status["tasks"]["succeeded"]) == ("timeout", None, 0)


def test_stopping_reaches_processes_that_ignore_term_or_left_the_group(hop):
    script = "trap '' TERM; sleep 300 & echo $! >> pids; setsid sleep 300 & echo $! >> pids; echo $$ >> pids; wait"
    job = hop.start("run", "--grace", "0.2", "--", "bash", "-c", script)
    until(lambda: len(hop.lines("pids")) == 3)
    assert hop.json("cancel", job)["state"] == "cancelled"
    assert not any(map(is_alive, hop.lines("pids")))
    assert hop.json("cancel", job)["state"] == "cancelled"


@pytest.mark.parametrize("how", ["", "setsid"])
def test_what_a_failed_task_leaves_behind_is_stopped(hop, how):
    hop("run", "--", "bash", "-c", f"{how} sleep 300 & echo $! > pid; sleep 0.2; exit 3", code=3)
    assert not is_alive(hop.lines("pid")[0])


def test_a_hanging_setup_obeys_the_time_limit(hop):
    assert (
        hop.json("run", "-t", "2s", "--setup", "echo $$ > pid; sleep 300", "--", "true", code=1)["state"] == "timeout"
    )
    assert not is_alive(hop.lines("pid")[0])


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("bad", ["1", "0|2"])
def test_bad_gpus_are_retired_and_eat_nothing(hop, bad, retries):
    hop.gpus(3)
    hop.write("gpuhop.toml", f"[defaults]\nretries = {retries}")
    done = hop(
        "sweep",
        "-p",
        "n=1..16",
        "--",
        "bash",
        "-c",
        f"[[ $CUDA_VISIBLE_DEVICES =~ {bad} ]] && exit 1; sleep 0.3 # {{n}}",
    )
    assert all(f"GPU {gpu} is retired" in done.stderr for gpu in bad.split("|"))


def test_a_bad_gpu_that_empties_the_queue_before_any_success_is_still_found(hop):
    hop.gpus(2)
    hop.write("jobs", "[ $CUDA_VISIBLE_DEVICES = 1 ] && exit 1; [ $GPUHOP_TASK != 0 ] || sleep 4\n" * 5)
    assert "GPU 1 is retired" in hop("sweep", "-f", "jobs").stderr


def test_the_last_retry_goes_to_another_gpu(hop):
    hop.gpus(2)
    hop("sweep", "--retries", "2", "-f", "-", input="[ $CUDA_VISIBLE_DEVICES = 0 ] && sleep 1\n" * 2)


def test_a_hung_nvidia_smi_does_not_end_a_running_sweep(hop):
    hop.gpus(2, apps=[{"gpu_uuid": uuid(1), "pid": 1, "process_name": "python"}])
    hop.start("sweep", "-f", "-", input="until [ -e go ]; do sleep 0.05; done\n" * 2)
    (hop.folder / "bin/nvidia-smi").unlink()
    hop.write("../bin/nvidia-smi", "#!/bin/sh\nexec sleep 300").chmod(0o755)
    client = hop.popen("wait")
    assert any(b"gave no answer" in line for line in client.stderr)
    hop.write("go", "")
    assert client.wait() == 0


def test_a_survivor_goes_on_logging_after_its_runner_is_killed(hop):
    job = hop.start("run", "--", "bash", "-c", "sleep 2; echo old; until [ -e go ]; do sleep 0.05; done; echo new")
    until(lambda: hop("logs").stdout)
    hop.kill_runner(job)
    hop.write("go", "")
    until(lambda: hop("logs").stdout == "old\nnew\n")


def test_bad_tasks_retire_no_gpu(hop):
    hop.gpus(2)
    done = hop("sweep", "-f", "-", input="sleep 1\n" + "exit 1\n" * 4 + "sleep 0.2\n" * 6, code=1)
    assert "retired" not in done.stderr
    assert (hop.status()["tasks"]["failed"], hop.status()["tasks"]["succeeded"]) == (4, 7)
    hop("sweep", "-f", "-", input="exit 1\n" * 40, code=1)
    assert {task["attempts"] for task in hop.tasks()} == {1}


def test_resume_runs_just_what_did_not_succeed(hop):
    hop("sweep", "--name", "s", "-p", "n=0..3", "--", "bash", "-c", 'echo {n} >> ran; [ {n} = 0 -o -n "$FIX" ]', code=1)
    (hop.cwd / "ran").unlink()
    assert hop.json("resume", "s", "--task", "2", "-e", "FIX=1", code=1)["tasks"]["failed"] == 2
    assert hop.json("resume", "s", "--slots", "1")["state"] == "succeeded"
    assert "nothing to resume" in hop("resume", "s").stderr
    assert hop.lines("ran") == ["2", "1", "3"]
    assert len(hop.json("ls")) == 1


@pytest.mark.parametrize("command", ["resume", "cancel", "rm"])
def test_survivors_of_a_killed_runner_are_ended_first(hop, command):
    first = (
        "setsid sleep 300 & echo $! >> pids; env -i sleep 300 & echo $! >> pids; echo $$ >> pids; exec env -i sleep 300"
    )
    second = "for pid in $(cat pids); do ! grep -qs ') [^Z]' /proc/$pid/stat || exit 1; done"
    job = hop.start("run", "--", "bash", "-c", f"if [ $GPUHOP_ATTEMPT = 0 ]; then {first}; else {second}; fi")
    bystander = hop.start("run", "--", "sleep", "300")
    until(lambda: len(hop.lines("pids")) == 3)
    hop.kill_runner(job)
    assert hop.json("wait", job, code=1)["state"] == "lost"
    assert all(map(is_alive, hop.lines("pids")))
    hop(command, job)
    assert not any(map(is_alive, hop.lines("pids")))
    assert hop.status(bystander)["tasks"]["running"] == 1


def test_resumes_at_once_start_one(hop):
    hop("run", "--", "bash", "-c", "[ $GPUHOP_ATTEMPT != 0 ] && echo >> ran && sleep 300", code=1)
    clients = [hop.popen("resume", "-d", "bash") for _ in range(4)]
    assert sorted(client.wait() for client in clients) == [0, 2, 2, 2]
    until(lambda: hop.lines("ran"))
    assert hop.tasks()[0]["attempts"] == 2


def test_a_submission_that_starts_late_runs_nothing_once_it_is_superseded(hop):
    folder = Path(hop.json("run", "--", "bash", "-c", "echo >> ran; false", code=1)["folder"])
    (folder / "submissions/2.json").write_bytes((folder / "submissions/1.json").read_bytes())
    late = subprocess.run([BIN / "python", folder / "runner.pyz", folder, "1", "0"], env=hop.env, capture_output=True)
    assert (b"has been resumed" in late.stderr, len(hop.lines("ran"))) == (True, 1)


def test_after_a_reboot_a_reused_pid_is_neither_believed_nor_signalled(hop):
    job = hop.start("run", "--", "bash", "-c", "[ $GPUHOP_ATTEMPT = 1 ] || sleep 300")
    hop.end_everything()
    with subprocess.Popen(["sleep", "300"]) as bystander:
        born = Path(f"/proc/{bystander.pid}/stat").read_text().split()[21]
        edit_json(start_folder(hop) / "owner.json", boot="an earlier boot", pid=bystander.pid, born=born)
        (start_folder(hop) / "summary.json").write_bytes(b"")
        assert hop.status(job)["state"] == "lost"
        hop("cancel", job)
        hop("resume", job)
        assert bystander.poll() is None
        bystander.kill()


def test_a_start_on_another_host_is_unknown_until_the_user_vouches(hop):
    job = hop.start("run", "--", "bash", "-c", "[ $GPUHOP_ATTEMPT = 1 ] || sleep 300")
    hop.end_everything()
    edit_json(start_folder(hop) / "owner.json", boot="other", host="elsewhere")
    assert hop.status(job)["state"] == "running"
    edit_json(start_folder(hop) / "summary.json", updated=time.time() - 1000)
    assert hop.status(job)["state"] == "unknown"
    assert "--force" in hop.refused("resume", job)
    assert "--force" in hop.refused("rm", job)
    hop("resume", "--force", job)


@pytest.mark.parametrize("damage", ["torn", "zeroed", "missing"])
def test_a_damaged_journal_is_lost_and_resumes(hop, damage):
    hop("sweep", "--slots", "1", "-p", "n=0..9", "--", "bash", "-c", "echo {n} >> ran; echo attempt $GPUHOP_ATTEMPT")
    journal = start_folder(hop) / "journal.jsonl"
    data = journal.read_bytes()
    first, last = (data.index(b'{"event":"ended","task":%d' % task) + 9 for task in (4, 6))
    if damage == "missing":
        journal.unlink()
    else:
        journal.write_bytes(data[:first] if damage == "torn" else data[:first] + bytes(last - first) + data[last:])
    assert hop.status()["state"] == "lost"
    hop("resume", "bash")
    again = {"torn": range(4, 10), "zeroed": range(4, 7), "missing": range(10)}[damage]
    assert hop.lines("ran")[10:] == list(map(str, again))
    assert hop("logs", "--task", "5", "--attempt", "0").stdout == "attempt 0\n"


def test_a_size_that_nfs_has_cached_is_not_taken_for_damage(hop):
    hop("run", "--", "true")
    stale = """
        import os
        real = os.stat
        def cached(path, **options):
            found = real(path, **options)
            return os.stat_result([*found[:6], 0, *found[7:]]) if str(path).endswith("journal.jsonl") else found
        os.stat = cached
    """
    hop.write("hook/sitecustomize.py", textwrap.dedent(stale))
    assert hop.json("status", env={"PYTHONPATH": str(hop.cwd / "hook")})["state"] == "succeeded"


@pytest.mark.parametrize("seed", range(6))
def test_killing_at_random_moments_loses_and_repeats_nothing(hop, seed):
    chance = random.Random(seed)
    hop.gpus(2)
    script = "echo {n} >> began; sleep 0.03; [ $(({n} % 7)) != 0 -o $GPUHOP_ATTEMPT != 0 ] && touch $GPUHOP_OUT/done"
    job = hop.start("sweep", "--per-gpu", "2", "--retries", "1", "-p", "n=0..149", "--", "bash", "-c", script)
    folder = Path(hop.status()["folder"])
    runs_when_done = {}
    for _ in range(3):
        time.sleep(chance.uniform(0, 0.5))
        if chance.random() < 0.5:
            hop.end_everything()
        elif is_alive(pid := hop.status()["native_id"] or 0):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        assert hop.json("wait", job, code=None)["state"] in ("lost", "succeeded")
        runs = collections.Counter(hop.lines("began"))
        for task in (task["task"] for task in hop.tasks() if task["state"] == "succeeded"):
            assert (folder / f"out/{task}/done").exists()
            runs_when_done.setdefault(str(task), runs[str(task)])
        if chance.random() < 0.5:  # A resume that is itself killed.
            client = hop.popen("resume", "-d", job)
            time.sleep(chance.uniform(0.05, 0.5))
            client.send_signal(signal.SIGKILL)
            client.wait()
        hop("resume", "-d", job, code=None)
    assert hop.json("wait", job)["tasks"]["succeeded"] == len(list(folder.glob("out/*/done"))) == 150
    runs = collections.Counter(hop.lines("began"))
    assert {task: runs[task] for task in runs_when_done} == runs_when_done


def test_a_task_whose_last_output_cannot_be_logged_is_not_done(hop):
    # The runner is stopped until the task has exited, so that it learns of the exit before it reads the output.
    task = "sleep 0.2; kill -STOP $PPID; (sleep 0.2; echo result; kill -CONT $PPID) & exit 0"
    setup = "ln -s /dev/full $GPUHOP_HOME/jobs/$GPUHOP_JOB/logs/0.0.log"
    job = hop.start("run", "--setup", setup, "--", "bash", "-c", f"set -m; {task}")
    until(lambda: hop.json("ls")[0]["state"] not in ("queued", "running"))
    (status,) = hop.json("ls")
    assert (status["id"], status["state"], "disk is full" in status["reason"]) == (job, "failed", True)


def test_a_full_disk_is_reported_and_nothing_is_falsely_done(hop):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    hop.home.mkdir(exist_ok=True)
    task = "[ {n} != 2 -o -e ../freed ] || cat /dev/zero > $GPUHOP_HOME/filler; echo result {n}; true"
    script = f"""
        mount -t tmpfs -o size=8m none $GPUHOP_HOME
        gpuhop sweep --json --name s --slots 1 -p n=0..4 -- bash -c {shlex.quote(task)} > full.json
        gpuhop run -- true 2> refusal; echo $? >> refusal
        rm $GPUHOP_HOME/filler; touch ../freed
        gpuhop resume s && gpuhop logs s > logs && gpuhop ls --json > all.json
    """
    subprocess.run(["unshare", "-rm", "bash", "-c", script], cwd=hop.cwd, env=hop.env, check=True)
    full = json.loads(hop.lines("full.json")[0])
    assert (full["state"], full["tasks"]["succeeded"]) == ("failed", 2)
    assert "disk is full" in full["reason"]
    assert hop.lines("logs")[-1] == "[4] result 4"
    assert "[2] result 2" in hop.lines("logs")
    assert "Traceback" not in str(hop.lines("refusal"))
    assert "disk is full" in str(hop.lines("refusal"))
    assert hop.lines("refusal")[-1] != "0"
