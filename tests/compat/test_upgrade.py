"""Jobs that a release finished, left running or left queued are handled by today's client, with their own runner."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.slow

SAVES = (
    "trap 'echo saved > $GPUHOP_OUT/checkpoint; exit 0' TERM; echo attempt $GPUHOP_ATTEMPT;"
    "[ $GPUHOP_ATTEMPT = 0 ] || exec cat $GPUHOP_OUT/checkpoint; sleep 300 & wait"
)
HOLDS = "echo holding; until [ -e go ]; do sleep 0.05; done"


def runner_of(status):
    return Path(status["folder"], "runner.pyz").read_bytes()


@pytest.fixture(
    params=[
        "local",
        *(pytest.param(name, marks=pytest.mark.cluster) for name in ("slurm", "kubernetes", "runpod", "modal")),
    ]
)
def anywhere(request, hop):
    if request.param == "slurm":
        request.getfixturevalue("site").add("there", "login")
    elif request.param == "kubernetes":
        request.getfixturevalue("pods").with_claim()
    elif request.param == "runpod":
        request.getfixturevalue("runpod").target(volume_size="10G")
    elif request.param == "modal":
        request.getfixturevalue("modal")
    if request.param != "local":
        hop.config.write_text(hop.config.read_text() + "yes = true\n")


def test_a_finished_sweep_is_listed_reported_fetched_resumed_and_removed(hop, old):
    hop.write("go.sh", 'echo loss=0.$1; echo $1 > result$1.txt; [ $1 = 1 -o -n "$FIX" ]')
    before = old.json("sweep", "--snapshot", "--name", "grid", "-p", "n=1,2", "--", "sh", "go.sh", "{n}", code=1)
    runner = runner_of(before)
    assert {**before, "tasks": {**before["tasks"], "pruned": 0, "cancelled": 0}}.items() <= hop.json("ls")[0].items()
    assert hop.tasks() == [{**task, "cause": None, "progress": None} for task in old.tasks()]
    for change in (["extend", "grid", "-p", "n=3"], ["cancel", "grid", "--task", "1"]):
        assert "keeps the runner of an earlier gpuhop" in hop.refused(*change)
    assert "lacks --per-gpu auto. Leave" in hop.refused("resume", "grid", "--per-gpu", "auto")
    assert "lacks --stop-on-nan" in hop.refused("resume", "grid", "--stop-on-nan")
    assert hop.json("report", "grid", "--sort", "min:loss")["best"]["value"] == 0.1
    assert hop.outputs() == [["loss=0.1"], ["loss=0.2"]]
    assert "0.2" in hop("report", "grid").stdout
    hop("fetch", "grid", "*.txt", "--to", "got")
    assert hop.lines("got/result2.txt") == ["2"]
    assert hop.json("resume", "grid", "-e", "FIX=1")["state"] == "succeeded"
    assert ([task["attempts"] for task in hop.tasks()], runner_of(before)) == ([1, 2], runner)
    assert hop.json("rm", "-y", "grid") == {"removed": [before["id"]]}
    hop("run", "--", "true")
    assert runner_of(hop.status()) != runner


def test_a_running_job_is_followed_entered_cancelled_resumed_and_fetched(hop, old, anywhere):
    job = old.start("run", "--", "bash", "-c", SAVES)
    follower = hop.popen("logs", "-f", job)
    assert follower.stdout.readline() == b"attempt 0\n"
    assert [(each["id"], each["state"]) for each in hop.json("ls")] == [(job, "running")]
    assert hop("shell", job, "--", "sh", "-c", "echo $GPUHOP_JOB").stdout == f"{job}\n"
    assert hop.json("cancel", job)["state"] == "cancelled"
    follower.wait()
    assert hop("resume", job, "-y").stdout == "attempt 1\nsaved\n"
    hop("fetch", job, "--to", "got")
    assert hop.lines("got/out/0/checkpoint") == ["saved"]
    hop("resume", job, "--task", 0, "-y")
    submissions = sorted(Path(hop.status()["folder"], "submissions").glob("[123].json"))
    assert len({json.loads(path.read_text())["settings"]["pod_image"] for path in submissions}) == 1


def test_queued_jobs_of_both_versions_take_turns_on_a_gpu(hop, old):
    hop.gpus(1)
    holder = old.start("run", "--", "sh", "-c", HOLDS)
    clients = [old, hop, old, old]
    queued = [each.start("run", "--", "sh", "-c", f"echo {n} >> order") for n, each in enumerate(clients)]
    assert all(holder in hop.status(job)["reason"] for job in queued)
    assert hop.json("cancel", queued[3])["state"] == "cancelled"
    hop.write("go", "")
    for job in queued[:3]:
        hop("wait", job)
    hop("resume", queued[3])
    assert hop.lines("order") == ["0", "1", "2", "3"]


def test_a_released_runner_waits_for_a_gpu_that_todays_holds(hop, old):
    hop.gpus(1)
    holder = hop.start("run", "--", "sh", "-c", HOLDS)
    assert holder in old.json("run", "-d", "--", "true")["reason"]
    hop.write("go", "")
    hop("wait")


@pytest.mark.cluster
def test_a_job_that_slurm_holds_runs_its_own_runner_and_code(site, old):
    hop = site.add("there", "login")
    hop.write("go.sh", "echo released")
    held, dropped = (old.json("run", "-d", "--sbatch=--hold", "--", "sh", "go.sh") for _ in range(2))
    hop.write("go.sh", "echo edited")
    assert [each["state"] for each in hop.json("ls")] == ["queued", "queued"]
    assert hop.json("cancel", dropped["id"])["state"] == "cancelled"
    hop("rm", dropped["id"])
    site.cluster.slurm("scontrol", "release", held["native_id"])
    hop("wait", held["id"])
    assert hop("logs").stdout == "released\n"


def test_the_tasks_of_a_killed_runner_are_ended_and_run_again(hop, old):
    job = old.start("run", "--", "bash", "-c", SAVES)
    until(lambda: hop("logs").stdout)
    hop.kill_runner(job)
    assert hop("resume", job).stdout == "attempt 1\nsaved\n"


def test_the_results_of_a_map_are_read_and_its_failed_calls_resumed(hop, old):
    job = old.python("""
        import os
        def call(n):
            return {"n": n, "inverse": 1 / int(os.environ.get("FIX", n))}
        results = gpuhop.map(call, [1, 0, 2], return_exceptions=True)
        list(results)
        print(results.job.id)
    """).stdout.strip()
    hop.python(f"""
        job = gpuhop.get({job!r})
        first, error, last = job.results(return_exceptions=True)
        assert (first, type(error), last) == ({{"n": 1, "inverse": 1.0}}, ZeroDivisionError, {{"n": 2, "inverse": 0.5}})
        assert list(job.resume(env={{"FIX": "4"}}).results())[1] == {{"n": 0, "inverse": 0.25}}
    """)


def test_a_new_sweep_goes_on_from_a_released_one(hop, old):
    hop.write("go.sh", "echo loss=0.$1; [ $1 = 1 ]")
    old("sweep", "--name", "first", "-p", "n=1,2", "--", "sh", "go.sh", "{n}", code=1)
    hop.write("go.sh", "echo loss=0.0$1")
    hop("sweep", "--from", "first", "--unfinished")
    assert [task["state"] for task in hop.tasks()] == ["succeeded"] * 2
    assert hop("logs", "--task", 1).stdout == "loss=0.02\n"


def test_a_released_config_gives_the_same_targets_and_tasks(hop, old):
    hop.config.write_text('[targets.cloud]\nkind = "runpod"\nvolume_size = "10G"\n[defaults]\ngrace = "5s"')
    hop.write("gpuhop.toml", '[jobs.train]\ncommand = "echo {lr} {b}"\nparam = {lr = [0.10, 1e-4], b = "1\\\\,2,[3"}')
    assert json.loads(hop("target", "ls", "--json").stdout) == json.loads(old("target", "ls", "--json").stdout)
    for client in (old, hop):
        client("sweep", "--job", "train")
        assert hop.outputs() == [["0.10 1,2"], ["0.10 [3"], ["1e-4 1,2"], ["1e-4 [3"]]


def test_what_a_program_pickled_still_loads(hop, old):
    old.python("""
        import os, pickle
        results = gpuhop.map(os._exit, [3], return_exceptions=True)
        saved = [*results, results.job, results.job.wait(), gpuhop.GpuhopError("a"), gpuhop.Unreachable("b")]
        saved.append(gpuhop.JobFailed("c", saved[2]))
        pickle.dump(saved, open("saved", "wb"))
    """)
    script = "import pickle; print(*(type(each).__name__ for each in pickle.load(open('saved', 'rb'))))"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=hop.cwd, env=hop.env, capture_output=True, text=True)
    assert loaded.stdout == "CallFailed Job Status GpuhopError Unreachable JobFailed\n", loaded.stderr
