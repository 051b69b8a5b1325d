"""`extend` and `cancel --task` change a sweep that is queued, running or has ended."""

import json
from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.runner

HOLDS = "touch at.$GPUHOP_TASK; until [ -e go -o -e go.$GPUHOP_TASK ]; do sleep 0.05; done; : {n}"


def states(hop, job=None):
    return [task["state"] for task in hop.tasks(job)]


def has_started(hop, *tasks):
    until(lambda: all((hop.cwd / f"at.{task}").exists() for task in tasks))


def store_change(folder, **change):
    """Leave what a command leaves that is killed just after it has stored its change."""
    rows = change.pop("rows", [])
    lines = [{"format": 1, "number": 1, "added": len(rows), **change}, *rows]
    Path(folder, "submissions/change.1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_an_ended_sweep_gets_new_values_crossed_with_its_others(hop):
    script = "echo {lr} {seed} > $GPUHOP_OUT/ran; [ {lr}{seed} != a1 ]"
    hop("sweep", "--name", "s", "-p", "lr=a,b", "-p", "seed=0,1", "--", "sh", "-c", script, code=1)
    assert "added 2 tasks to job" in hop("extend", "s", "-p", "seed=1..2", code=1).stderr
    hop.write("more.csv", "lr\nc\nb\n")
    assert hop.json("extend", "s", "--table", "more.csv", code=1)["tasks"]["total"] == 9
    found = hop.tasks()
    assert ["".join(task["parameters"].values()) for task in found[4:]] == ["a2", "b2", "c0", "c1", "c2"]
    assert [(task["attempts"], task["state"]) for task in found[:2]] == [(1, "succeeded"), (1, "failed")]
    assert (hop("fetch", "s", "--to", "got").returncode, hop.lines("got/out/8/ran")) == (0, ["c 2"])
    assert "has all of those tasks already" in hop("extend", "s", "-p", "lr=c").stderr
    assert "Did you mean 'seed'" in hop.refused("extend", "s", "-p", "sed=3")
    again = hop.json("sweep", "--from", "s", "--unfinished", code=1)
    assert (again["tasks"]["total"], [task["attempts"] for task in hop.tasks()].count(1)) == (9, 1)


def test_a_file_of_commands_gets_the_lines_that_it_lacks(hop):
    job = hop.json("sweep", "-f", "-", input="echo a\necho b\n")["id"]
    hop("extend", job, "-f", "-", input="echo a\necho b\necho b\necho c\n")
    assert hop.outputs() == [["a"], ["b"], ["b"], ["c"]]
    assert "-f FILE" in hop.refused("extend", job, "-p", "n=1")


@pytest.mark.slow
def test_a_running_sweep_takes_again_the_gpus_and_slots_that_it_may_have(hop):
    hop.gpus(2)
    job = hop.start("sweep", "--per-gpu", 3, "-p", "n=0,1", "--", "sh", "-c", "echo $GPUHOP_SLOT > slot.{n};" + HOLDS)
    has_started(hop, 0, 1)
    hop.write("go.1", "")
    journal = next(hop.home.rglob("journal.jsonl"))
    until(lambda: '"places":["GPU 0"]' in journal.read_text().splitlines()[-1])
    assert "cannot be changed now" in hop.refused("extend", job, "-p", "n=2", "--per-gpu", 1)
    assert hop.json("extend", job, "-d", "-p", "n=0..7")["tasks"]["total"] == 8
    has_started(hop, 2, 3, 4, 5, 6)
    running = [task for task in hop.tasks() if task["state"] == "running"]
    assert sorted(task["gpus"] for task in running) == list("000111")
    assert sorted(hop.lines(f"slot.{task['task']}")[0] for task in running) == list("012345")
    hop.write("go", "")
    assert hop.json("wait")["tasks"]["succeeded"] == 8


def test_cancelled_tasks_stop_or_never_start_and_run_again_only_by_name(hop):
    script = "trap 'echo saved; exit 0' TERM; " + HOLDS
    job = hop.start("sweep", "--slots", 1, "--retries", 2, "-p", "n=0..3", "--", "sh", "-c", script)
    has_started(hop, 0)
    assert hop.json("cancel", job, "--task", 0, "--task", 1)["tasks"]["cancelled"] == 2
    has_started(hop, 2)
    hop.write("go", "")
    assert hop.json("wait")["state"] == "succeeded"
    assert (states(hop), "saved" in hop("logs", "--task", 0).stdout) == (["cancelled"] * 2 + ["succeeded"] * 2, True)
    assert "task 2 had already ended: succeeded" in hop("cancel", job, "--task", 2).stderr
    assert "no task 4" in hop.refused("cancel", job, "--task", 4)
    assert "nothing to resume" in hop("resume", job).stderr
    hop("resume", job, "--task", 1)
    assert states(hop)[:2] == ["cancelled", "succeeded"]


@pytest.mark.slow
def test_a_queued_sweep_is_changed_and_is_cancelled_with_its_last_task(hop):
    first = hop.start("run", "--", "sh", "-c", HOLDS)
    job = hop.start("sweep", "--after", first, "-p", "n=0,1", "--", "echo", "{n}")
    other = hop.start("sweep", "--after", first, "-p", "n=0", "--", "echo", "{n}")
    assert hop.json("extend", job, "-d", "-p", "n=2,3")["state"] == "queued"
    hop("cancel", job, "--task", 0, "--task", 3)
    assert hop.json("cancel", other, "--task", 0)["state"] == "cancelled"
    assert "is a run" in hop.refused("cancel", first, "--task", 0)
    hop.write("go", "")
    hop("wait", job)
    assert hop.outputs(job) == [["1"], ["2"]]


def test_changes_outlast_a_killed_runner(hop):
    job = hop.start("sweep", "--slots", 1, "-p", "n=0,1", "--", "sh", "-c", HOLDS)
    has_started(hop, 0)
    hop("extend", job, "-d", "-p", "n=2")
    hop.kill_runner(job)
    hop("cancel", job, "--task", 0)
    assert (hop.status()["state"], states(hop)) == ("lost", ["cancelled", "pending", "pending"])
    hop.write("go", "")
    hop("resume", job)
    assert [(task["state"], task["attempts"]) for task in hop.tasks()] == [("cancelled", 1), *[("succeeded", 1)] * 2]


@pytest.mark.parametrize(
    ("command", "state"), [("wait", "succeeded"), ("resume", "succeeded"), ("cancel", "cancelled")]
)
def test_tasks_that_were_added_too_late_are_never_a_success(hop, command, state):
    done = hop.json("sweep", "-p", "n=0", "--", "echo", "{n}")
    store_change(done["folder"], total=2, rows=[{"n": "1"}])
    assert [(each["state"], each["tasks"]["pending"]) for each in hop.json("ls")] == [("queued", 1)]
    assert hop.json(command, done["id"])["state"] == state
    assert hop.outputs() == [["0"], ["1"]][: 1 + (state == "succeeded")]


@pytest.mark.slow
def test_commands_that_extend_at_once_add_each_task_once(hop):
    job = hop.start("sweep", "--slots", 2, "-p", "n=0", "--", "sh", "-c", HOLDS)
    commands = [hop.popen("extend", job, "-d", "-p", f"n={n},9") for n in (1, 2, 3)]
    assert [command.wait() for command in commands] == [0, 0, 0]
    hop.write("go", "")
    hop("wait")
    assert sorted(task["parameters"]["n"] for task in hop.tasks()) == list("01239")


@pytest.mark.slow
def test_from_python_and_a_cancelled_call_of_map(hop):
    done = hop.python("""
        import time
        job = gpuhop.sweep(["echo", "{n}"], param={"n": [1]}, name="s")
        job.wait()
        print(job.extend(param={"n": [1, 2]}).wait().tasks["succeeded"])
        results = gpuhop.map(time.sleep, [300, 0], slots=1, return_exceptions=True)
        print(results.job.cancel(task=0).tasks["cancelled"], [type(each).__name__ for each in results])
    """)
    assert done.stdout == "2\n1 ['CallFailed', 'NoneType']\n"


@pytest.mark.slow
def test_a_job_that_comes_after_waits_for_tasks_that_were_added_too_late(hop):
    done = hop.json("sweep", "-p", "n=0", "--", "touch", "{n}")
    store_change(done["folder"], total=2, rows=[{"n": "1"}])
    later = hop.start("run", "--after", done["id"], "--", "ls", "1")
    hop("wait", done["id"])
    hop("wait", later)
