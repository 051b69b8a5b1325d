"""Searches and changes to a sweep, across nodes, shards and pods."""

import json
import math
from pathlib import Path

import pytest

import training
from harness import until

pytestmark = pytest.mark.cluster


def test_a_search_on_two_nodes_is_requeued_extended_and_names_the_best_setting(site):
    hop = site.add("stat", "login")
    training.add_script(hop, "search_train.py")
    slow_disk, slow_start = site.shared / "slow-disk", site.shared / "slow-start"
    slow_disk.touch()
    slow_start.touch()
    where = ["--nodes", 2, "-g", 2, "--per-gpu", 2, "--requeue", "-t", "1h"]
    where += ["-e", f"SLOW_DISK={slow_disk}", "-e", f"SLOW_START={slow_start}"]
    space = ["--samples", 8, "--sample-seed", 3, "-p", "lr=loguniform(1e-5,1e-1)", "-p", "seed=0..2"]
    command = ["python3", "train.py", "--lr", "{lr}", "--seed", "{seed}", "--out", "{gpuhop.out}"]
    job = hop.json(
        "sweep", "-d", "--name", "lr", *where, *space, "--minimize", "val_loss", "--prune", "asha", "--", *command
    )
    # Task 0 is worse than task 7, so it is sure to be pruned if it comes to the first rung later.
    journal = Path(job["folder"], "starts/0.1/journal.jsonl")
    until(lambda: journal.exists() and '"rung","task":7,' in journal.read_text())
    slow_start.unlink()
    until(lambda: hop.tasks()[0]["state"] == "pruned")
    site.reach_time_limit(job["native_id"])
    until(lambda: "requeue" in journal.read_text())
    slow_disk.unlink()
    hop("cancel", "lr", "--task", 23)
    ended = hop.json("extend", "lr", "--samples", 4)
    assert (ended["state"], ended["tasks"]["total"], ended["tasks"]["pruned"] > 12) == ("succeeded", 36, True)
    tasks = hop.tasks()
    assert max(task["attempts"] for task in tasks) == 2
    assert {line.rpartition(" ")[2] for line in hop("logs").stdout.splitlines() if "training on" in line} == {
        "n1",
        "n2",
    }
    lines = [
        line for path in Path(job["folder"]).glob("starts/*/journal.jsonl") for line in path.read_text().splitlines()
    ]
    judged = [(event["task"], event["reports"]) for event in map(json.loads, lines) if event["event"] == "rung"]
    assert len(judged) == len(set(judged))
    truly_best = min((task["parameters"]["lr"] for task in tasks), key=lambda lr: abs(math.log10(float(lr)) + 3))
    assert hop("report", "lr", "--over", "seed").stdout.count(f": lr={truly_best}") == 1


def test_shards_are_extended_and_say_what_is_weaker(site):
    hop = site.add("stat", "login")
    gate = site.shared / "go"
    search = ["--jobs", 2, "-g", 1, "--minimize", "loss"]
    assert "cannot go with --jobs" in hop.refused(
        "sweep", *search, "--samples", 4, "--sampler", "tpe", "-p", "n=uniform(0,1)", "--", "echo", "{n}"
    )
    script = f"[ {{n}} != 1 ] || until [ -e {gate} ]; do sleep 0.1; done"
    assert (
        "ranks only its own"
        in hop("sweep", "-d", "--name", "s", *search, "--prune", "asha", "-p", "n=0,1", "--", "sh", "-c", script).stderr
    )
    until(lambda: sorted(row[2] for row in site.slurm_jobs(hop.status()["id"])) == ["COMPLETED", "RUNNING"])
    hop("extend", "s", "-d", "-p", "n=2,3")
    hop("cancel", "s", "--task", 1)
    hop("wait")
    assert [task["state"] for task in hop.tasks()] == ["succeeded", "cancelled", "succeeded", "succeeded"]


def test_a_nan_on_the_first_node_stops_a_run_on_two(site):
    script = "[ $GPUHOP_SLOT = 1 ] || echo loss=nan; sleep 300"
    hop = site.add("stat", "login")
    status = hop.json("run", "--nodes", 2, "--stop-on-nan", "--", "sh", "-c", script, code=1)
    assert (status["state"], status["tasks"]["failed"], hop.json("why")["cause"]) == ("failed", 1, "diverged")


def test_a_change_reaches_a_pod(hop, runpod):
    runpod.target()
    script = "echo loss={n} | tee $GPUHOP_OUT/said; [ {n} != 1 ] || sleep 300"
    job = hop.start("sweep", "-y", "-g", "h100-sxm:1", "-p", "n=1", "--", "sh", "-c", script)
    until(lambda: hop.status()["tasks"]["running"])
    hop("extend", job, "-d", "-p", "n=2")
    hop("cancel", job, "--task", 0)
    hop("wait")
    hop("extend", job, "-y", "-p", "n=3")
    assert [(task["state"], task["attempts"]) for task in hop.tasks()] == [("cancelled", 1), *[("succeeded", 1)] * 2]
    hop("fetch", "--to", "got")
    assert (hop.lines("got/out/1/said"), hop.lines("got/out/2/said")) == (["loss=2"], ["loss=3"])
