"""Tasks that diverge or go quiet are failed on request, and pointed out otherwise."""

import os

import pytest

from harness import Terminal, until

pytestmark = pytest.mark.runner


def test_a_task_whose_loss_is_nan_fails_and_its_slot_goes_to_the_next(hop):
    lines = (
        "trap 'exit 0' TERM; echo loss=1; echo loss=nan; sleep 300 & wait\necho loss=inf\necho best_loss=inf loss=1\n"
    )
    done = hop("sweep", "--slots", 1, "--stop-on-nan", "-f", "-", input=lines, code=1)
    assert [(task["state"], task["cause"]) for task in hop.tasks()] == [
        *[("failed", "diverged")] * 2,
        ("succeeded", None),
    ]
    assert ("task 0 has failed: its loss is nan" in done.stderr, hop.json("why")["cause"]) == (True, "diverged")


@pytest.mark.parametrize("options", [["--stop-on-nan"], ["--smoke", "5m"], ["--smoke", "5m", "--smoke-until", "step"]])
def test_a_nan_loss_fails_a_run_and_a_smoke_stage(hop, options):
    status = hop.json("run", *options, "--", "sh", "-c", "echo step=1 loss=nan; sleep 300", code=1)
    assert (status["state"], "no longer finite" in status["reason"], hop.json("why")["cause"]) == (
        "failed",
        True,
        "diverged",
    )


@pytest.mark.slow
def test_a_quiet_task_fails_unless_it_writes_files(hop):
    lines = "echo waiting; [ -e go ] || sleep 300\nuntil [ -e go ]; do touch $GPUHOP_OUT/checkpoint; sleep 0.1; done\n"
    job = hop.start("sweep", "--slots", 2, "--task-idle", "3s", "-f", "-", input=lines)
    until(lambda: hop.status()["tasks"]["failed"])
    hop.write("go", "")
    hop("wait", code=1)
    assert [(task["state"], task["cause"]) for task in hop.tasks()] == [("failed", "task-idle"), ("succeeded", None)]
    assert f"gpuhop resume {job} --task-idle 0" in hop.json("why")["fix"]
    hop("resume", job, "--task-idle", 0)


@pytest.mark.slow
def test_status_why_and_the_live_view_show_progress_and_problems(hop):
    lines = [
        "echo epoch=9 val_acc=0.8",
        "echo epoch=9 val_acc=0.9",
        "echo epoch=3 val_acc=0.5; sleep 300",
        "echo step=7 loss=nan; sleep 300",
    ]
    hop.start("sweep", "--slots", 4, "-f", "-", input="\n".join(lines))
    until(lambda: len(hop.outputs()) == 4 and hop.status()["tasks"]["succeeded"] == 2)
    (log,) = hop.home.rglob("2.0.log")
    for path in (log, log.parents[1] / "out/2"):
        os.utime(path, (0, path.stat().st_mtime - 3600))
    shown = hop("status").stdout
    for text in (
        "val_acc=0.9 in task 1",
        "epoch=3 val_acc=0.5 (quiet for 1h",
        "step=7 loss=nan",
        "the loss of task 3 is nan",
        "task 2 has printed nothing for 1h",
    ):
        assert text in shown
    assert hop.tasks()[2]["progress"]["metrics"] == {"epoch": 3, "val_acc": 0.5}
    why = hop.json("why")
    assert (why["cause"], "task 2 has printed nothing" in why["summary"]) == ("diverged", True)
    terminal = Terminal(hop, "wait")
    terminal.expect("best so far: val_acc=0.9 in task 1")
    terminal.expect("epoch=3 val_acc=0.5")


def test_a_job_that_succeeded_with_a_nan_loss_says_so(hop):
    hop("run", "--", "echo", "loss=nan")
    assert "the loss of task 0 is nan" in hop("status").stdout
    assert hop.json("why")["summary"] == "The job succeeded. But the loss of task 0 is nan."


@pytest.mark.slow
def test_a_task_that_saves_quietly_has_not_gone_idle(hop):
    script = "trap 'sleep 3; exit 0' TERM; while :; do echo; sleep 0.1; done"
    assert hop.json("run", "-t", "1s", "--task-idle", "2s", "--", "sh", "-c", script, code=1)["state"] == "timeout"
