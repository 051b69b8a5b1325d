"""`--per-gpu auto` through the real runner. Tasks wait for each other, so a slow machine only takes longer."""

import os
import re
import signal

import pytest

import pretend_gpu
from gpuhop.remote.jobdir.packing import parse_packing
from gpuhop.ui.packing import describe
from harness import Terminal, read_each_process, until
from pretend_gpu import TASK, events

pytestmark = pytest.mark.runner

AUTO = ("sweep", "--per-gpu", "auto")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
# It reports steps until that many tasks have started, which only a rising number allows.
MEETING = """
touch began.$GPUHOP_TASK; i=0
until [ $(ls began.* | wc -l) -ge {count} ]; do i=$((i + 1)); {report}; sleep 0.05; done
"""
STEP = 'echo "step=$i loss=0.5"'


def meeting(count, report=STEP):
    return MEETING.format(count=count, report=report)


def crowded(hop):
    return [(each["task"], each["crowded"]["limit"]) for each in events(hop, "ended") if "crowded" in each]


def test_the_number_rises_while_steps_do_and_the_job_says_so(hop):
    hop.gpus(1)
    said = hop(*AUTO, "-p", "n=1..4", "--", "sh", "-c", meeting(3), "{n}").stderr
    decisions = [(each["number"], each["best"]) for each in events(hop, "packing")]
    assert decisions[:2] == [(1, 1), (2, 1)]
    assert {(2, 2), (3, 2)} <= set(decisions)
    last = parse_packing(events(hop, "packing")[-1])
    (found,) = describe([last], is_running=False)  # A busy machine may widen the gain to a range.
    assert (last.best > 1, last.gain > 1) == (True, True)
    assert f"--per-gpu auto chose {found}\n" in said
    assert f"auto:    {found}\n" in hop("status").stdout
    assert "without MPS" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "report",
    [
        r'printf "\r 3%%|#  | $i/9000 [00:01<01:00, 20.00it/s]"',
        '[ $i = 1 ] && echo step,loss > $GPUHOP_OUT/log.csv; echo "$i,0.5" >> $GPUHOP_OUT/log.csv',
    ],
    ids=["bar", "file"],
)
def test_a_progress_bar_or_a_loggers_file_shows_progress_too(hop, report):
    hop.gpus(1)
    hop(*AUTO, "-p", "n=1,2", "--", "sh", "-c", meeting(2, report), "{n}")
    assert events(hop, "packing")[1]["number"] == 2


@pytest.mark.slow
def test_silent_tasks_are_added_by_the_gpus_readings(hop):
    pretend_gpu.install(hop, "nvml")
    job = hop.start(*AUTO, "-p", "n=1..9", "--", *TASK, "n={n}", "seconds=300", "busy=40")
    until(lambda: any(each["limit"] == "utilization" for each in events(hop, "packing")))
    assert hop.status()["tasks"]["running"] == 2
    assert "2 tasks on each GPU (the tasks show no progress" in hop("status").stdout
    hop("cancel", job)


@pytest.mark.slow
@pytest.mark.parametrize("readings", ["nvml", "nvml with host pids", "nvidia-smi"])
def test_memory_is_not_booked_twice(hop, readings):
    pretend_gpu.install(hop, readings)
    job = hop.start(*AUTO, "-p", "n=1..40", "--", *TASK, "n={n}", "seconds=300", "steps=6000", "megabytes=30000")
    until(lambda: any(each["limit"] == "gpu-memory" for each in events(hop, "packing")))
    assert [each["task"] for each in events(hop, "started")] == [0, 1]
    assert events(hop, "packing")[-1]["gpu_megabytes"] == 30000
    assert "2 tasks on each GPU (limited by GPU memory)" in hop("cancel", job).stderr + hop("status").stdout


def test_with_no_readings_a_task_that_runs_out_of_memory_runs_again_and_lowers_the_number(hop):
    pretend_gpu.install(hop, "nothing")
    job = hop.start(*AUTO, "-p", "seconds=300,0.01", "--", *TASK, "seconds={seconds}", "steps=6000", "megabytes=45000")
    until(lambda: crowded(hop))
    hop("cancel", job, "--task", 0)
    said = hop("wait", job).stderr
    assert "task 1 ran out of GPU memory beside 1 other after" in said
    assert "chose 1 task on each GPU (limited by GPU memory)\n1 attempt ran out of memory or time" in said
    assert (hop.tasks()[1]["state"], hop.tasks()[1]["attempts"]) == ("succeeded", 2)


def sweep_with_mishap(hop, mishap, *options, code=0):
    """Task 1 starts beside task 0, and has the mishap. Task 0 ends once the journal tells of that."""
    hop.gpus(1)
    has_ended = "grep -qs '\"ended\"' $GPUHOP_OUT/../../starts/*/journal.jsonl"
    first = f"[ $GPUHOP_ATTEMPT != 0 ] || until {has_ended}; do i=$((i + 1)); {STEP}; sleep 0.05; done"
    return hop(*AUTO, *options, "-f", "-", input=f"{first}\n{mishap}\n", code=code)


@pytest.mark.parametrize(
    ("mishap", "limit"),
    [
        ("kill -9 $$", "host-memory"),
        ("python3 -c 'raise RuntimeError(\"CUDA out of memory\")'; echo done", "gpu-memory"),
        pytest.param("python3 -c 'import time; time.sleep(5); raise RuntimeError(\"CUDA out of memory\")' 2> errors.txt; echo done", "gpu-memory", marks=pytest.mark.slow),
    ],
    ids=["killed", "exit code 0", "redirected"],
)  # fmt: skip
def test_other_ways_to_run_out_of_memory_beside_others(hop, mishap, limit):
    sweep_with_mishap(hop, f"[ $GPUHOP_ATTEMPT = 1 ] || {{ {mishap}; }}")
    assert crowded(hop) == [(1, limit)]
    assert [task["attempts"] for task in hop.tasks()] == [1, 2]


@pytest.mark.slow
def test_a_task_that_times_out_beside_others_runs_again(hop):
    sweep_with_mishap(hop, "[ $GPUHOP_ATTEMPT = 1 ] || sleep 60", "--task-time", "6s")
    assert (1, "task-time") in crowded(hop)


def test_a_task_fails_only_alone_and_only_then_uses_its_retries(hop):
    sweep_with_mishap(hop, f"echo '{OOM}'; exit 1", "--retries", 1, code=1)
    endings = [(each["task"], "crowded" in each, each.get("retry", False)) for each in events(hop, "ended")]
    assert endings == [(1, True, True), (0, False, False), (1, False, True), (1, False, False)]
    why = hop.json("why")
    assert (why["cause"], "--per-gpu" in why["fix"]) == ("cuda-oom", False)


@pytest.mark.parametrize(
    ("mishap", "state"),
    [("echo 'ValueError: bad'; exit 1", "failed"), (f"echo '{OOM} Retrying with a smaller batch'; for i in 1 2 3 4; do {STEP}; done", "succeeded")],
    ids=["another error", "recovered"],
)  # fmt: skip
def test_any_other_ending_stands(hop, mishap, state):
    sweep_with_mishap(hop, mishap, code=None)
    assert (hop.tasks()[1]["state"], hop.tasks()[1]["attempts"]) == (state, 1)


def test_a_task_that_floods_its_log_still_shows_its_steps(hop):
    hop.gpus(1)
    hop(*AUTO, "-p", "n=1,2", "--", "sh", "-c", meeting(2, f"seq 50000; {STEP}"), "{n}")
    assert events(hop, "packing")[1]["number"] == 2


def test_tasks_share_their_gpus_cores_and_expect_neighbours_from_the_start(hop):
    hop.gpus(1)
    show = "echo $(grep Cpus_allowed_list /proc/$$/status) $OMP_NUM_THREADS $XLA_PYTHON_CLIENT_PREALLOCATE"
    hop(*AUTO, "-p", "n=1..8", "--", "sh", "-c", show, "{n}")
    (allowed,) = re.findall(r"Cpus_allowed_list:\s+(\S+)", dict(read_each_process("status"))[os.getpid()].decode())
    threads = max(len(os.sched_getaffinity(0)) // 8, 1)
    assert hop.outputs()[0] == [f"Cpus_allowed_list: {allowed} {threads} false"]


@pytest.mark.slow
def test_resume_starts_from_what_was_learned_and_may_change_to_or_from_a_fixed_number(hop):
    hop.gpus(1)
    endless = meeting(99)
    job = hop.start(*AUTO, "-p", "n=1..3", "--", "sh", "-c", endless, "{n}")
    until(lambda: any(each["best"] > 1 for each in events(hop, "packing")))
    hop("cancel", job)
    learned, before = events(hop, "packing")[-1], len(events(hop, "packing"))
    hop.start("resume", job)
    first = until(lambda: events(hop, "packing")[before:])[0]
    assert (first["number"], first["best"], first["gain"]) == (learned["best"], learned["best"], learned["gain"])
    hop("cancel", job)
    hop.start("resume", job, "--per-gpu", 1)
    assert "auto:" not in hop("status").stdout
    hop("cancel", job)
    hop.start("resume", job, "--per-gpu", "auto")
    assert "auto:" in hop("status").stdout
    hop("cancel", job)


@pytest.mark.slow
def test_the_live_view_shows_the_search(hop):
    hop.gpus(1)
    terminal = Terminal(hop, *AUTO, "-p", "n=1..2", "--", "sh", "-c", meeting(3), "{n}")
    terminal.expect("--per-gpu auto: 2 tasks on each GPU")
    hop.write("began.more", "")
    assert terminal.finish() == 0


def test_it_goes_with_warm_starts_mps_and_a_search(hop):
    hop.gpus(1)
    hop.write("train.py", f"import subprocess\nsubprocess.run({meeting(2)!r}, shell=True)\nprint('val_loss=1')")
    options = ["--warm", "--mps", "--samples", 3, "-p", "lr=uniform(0,1)", "--minimize", "val_loss", "--prune", "asha"]
    said = hop(*AUTO, *options, "--", "python", "train.py", "{lr}").stderr
    assert ("cold" in said, "GPU 0: no task was seen using MPS" in said) == (False, True)
    assert [each["value"] for each in events(hop, "rung")] == [1, 1, 1]


def test_it_packs_an_array(hop):
    hop.gpus(1)
    hop.write("array.sbatch", f"#!/bin/bash\n#SBATCH --array=0-2 --gres=gpu:1\n{meeting(2)}")
    assert "--per-gpu auto chose" in hop("sbatch", "--per-gpu", "auto", "array.sbatch").stderr


@pytest.mark.slow
def test_the_sweep_outlives_its_readings(hop):
    pretend_gpu.install(hop, "nvml")
    job = hop.start(*AUTO, "-p", "n=1..3", "--", *TASK, "n={n}", "seconds=300", "steps=6000", "megabytes=45000")
    until(lambda: any(each["limit"] == "gpu-memory" for each in events(hop, "packing")))
    command = f"{hop.status()['folder']}/runner.pyz\0usage\0".encode()
    (helper,) = [pid for pid, line in read_each_process("cmdline") if line.endswith(command)]
    os.kill(helper, signal.SIGKILL)
    until(lambda: crowded(hop))
    assert "goes by progress alone" in events(hop, "note")[-1]["text"]
    hop("cancel", job)


def test_what_is_refused_and_what_a_config_may_say(hop):
    sweep = ["-p", "n=1,2", "--", "echo", "{n}"]
    assert "--per-gpu needs a GPU" in hop.refused(*AUTO, *sweep)
    assert "a whole number, or auto" in hop.refused("sweep", "--per-gpu", "automatic", *sweep)
    assert "cannot go with --per-gpu" in hop.refused(*AUTO, "--slots", 2, *sweep)
    hop.gpus(1)
    hop.write("gpuhop.toml", '[defaults]\nper-gpu = "auto"\n')
    assert "as many tasks at a time as turn out best" in hop("sweep", "--dry-run", *sweep).stdout
    assert "2 tasks at a time" in hop("sweep", "--dry-run", "--per-gpu", 2, *sweep).stdout
