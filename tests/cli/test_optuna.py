"""Pruning is compared with Optuna's own, and its TPE proposes tasks."""

import json
import math
import random
import statistics
import sys
import sysconfig
import zipfile

import pytest

from gpuhop.remote.search.asha import Asha
from harness import until
from wheels import make_wheel

pytestmark = pytest.mark.frameworks

TPE = ["--sampler", "tpe", "--sample-seed", 1, "--minimize", "loss", "-p", "x=uniform(-10,10)"]


def make_curves(seed, count, length):
    """Return noisy curves, with ties and with values that are not finite."""
    generator = random.Random(seed)
    levels = [generator.random() for _ in range(count)]
    odd = [math.nan, math.inf, *[None] * 40]
    return [
        [generator.choice(odd) or round(level + generator.random() / 3, 1) for _ in range(length)] for level in levels
    ]


def optuna_prunes_at(curves, order, first, factor, direction):
    """Return the report at which Optuna prunes each trial. `order` says which trial reports next."""
    import optuna

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=first, reduction_factor=factor)
    study = optuna.create_study(direction=direction, pruner=pruner)
    trials, reports, pruned = [study.ask() for _ in curves], [0] * len(curves), {}
    for task in order:
        if task not in pruned:
            reports[task] += 1
            trials[task].report(curves[task][reports[task] - 1], reports[task])
            if trials[task].should_prune():
                pruned[task] = reports[task]
    return pruned


@pytest.mark.parametrize(("first", "factor", "direction"), [(1, 3, "minimize"), (2, 2, "maximize"), (3, 4, "minimize")])
def test_decisions_are_optunas_in_any_interleaving(first, factor, direction):
    for seed in range(5):
        curves, order = make_curves(seed, 40, 13), list(range(40)) * 13
        random.Random(seed).shuffle(order)
        asha, reports, rungs, pruned = Asha(first, factor, (), direction == "maximize"), [0] * 40, {}, {}
        for task in order:
            reports[task] += 1
            if task not in pruned and asha.is_rung(reports[task]):
                rung, value = rungs.setdefault(reports[task], []), curves[task][reports[task] - 1]
                if asha.prunes(value, rung):
                    pruned[task] = reports[task]
                rung.append(value)
        assert 10 < len(pruned) < 40
        assert pruned == optuna_prunes_at(curves, order, first, factor, direction)


def events(hop, kind):
    lines = (line for path in sorted(hop.home.rglob("journal.jsonl")) for line in path.read_text().splitlines())
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def test_the_runners_decisions_are_optunas(hop):
    curves = make_curves(0, 30, 10)
    for task, curve in enumerate(curves):
        hop.write(f"{task}.log", "".join(f"epoch {epoch}: val loss {value}\n" for epoch, value in enumerate(curve)))
    hop("sweep", "--slots", 1, "--minimize", "val_loss", "--prune", "asha", "-p", "n=0..29", "--", "cat", "{n}.log")
    pruned = {event["task"]: event["reports"] for event in events(hop, "rung") if event["pruned"]}
    assert pruned == optuna_prunes_at(curves, sorted(list(range(30)) * 10), 1, 3, "minimize")


def test_tpe_closes_in_and_goes_on_after_a_kill(hop):
    loss = 'awk \'BEGIN { print "loss=" (({x}) - 3) ^ 2 + ("{c}" == "bad") * 50 + {n} / 100 }\''
    script = f"[ $GPUHOP_TASK.$GPUHOP_ATTEMPT != 30.0 ] || {{ touch held; sleep 300; }}; : {{seed}}; {loss}"
    options = ["--samples", 20, "-p", "c=choice(good,bad)", "-p", "n=randint(1,4)", "-p", "seed=0,1", "--slots", 1]
    job = hop.start("sweep", *TPE, *options, "--", "sh", "-c", script)
    until((hop.cwd / "held").exists)
    before = hop.tasks()
    assert [len(task["parameters"]) for task in before[30:33]] == [4, 4, 1]
    hop.kill_runner(job)
    hop("resume", job)
    hop("extend", job, "--samples", 25)
    after = hop.tasks()
    assert [task["parameters"] for task in after[:32]] == [task["parameters"] for task in before[:32]]
    assert [event["sample"] for event in events(hop, "proposed")] == list(range(10, 45))
    assert [task["parameters"]["x"] for task in after[::2]] == [task["parameters"]["x"] for task in after[1::2]]
    late = [task["parameters"] for task in after[50::2]]
    # At random, the median distance would be 5, and half would be bad.
    assert statistics.median(abs(float(each["x"]) - 3) for each in late) < 3
    assert sum(each["c"] == "bad" for each in late) < 7
    assert not (hop.home / "envs").exists()


def test_optuna_is_installed_beforehand_if_the_jobs_python_lacks_it(hop):
    # This wheel stands in for the index. It leads to the real Optuna, which the tests' own environment has.
    wheel = make_wheel(hop.folder / "wheels", "optuna", "5.1.0")
    with zipfile.ZipFile(wheel) as stub:
        members = {name: stub.read(name) for name in stub.namelist() if name != "optuna.py"}
    with zipfile.ZipFile(wheel, "w") as real:
        for name, data in {**members, "optuna.pth": sysconfig.get_path("purelib")}.items():
            real.writestr(name, data)
    command = [
        "--samples",
        11,
        "--",
        "python3",
        "-c",
        "import importlib.util as u; print('loss={x}', u.find_spec('optuna'))",
    ]
    (hop.folder / "bin/python3").symlink_to(sys._base_executable)
    env = {"UV_NO_INDEX": "1", "UV_OFFLINE": "1"}
    failed = hop.json("sweep", *TPE, *command, env=env, code=1)
    assert (failed["stage"], "Optuna" in failed["reason"], failed["tasks"]["pending"]) == ("env", True, 11)
    hop("resume", failed["id"], env={**env, "UV_FIND_LINKS": str(wheel.parent)})
    assert (len(events(hop, "proposed")), hop.outputs()[10][0].endswith("None")) == (1, True)
    assert hop.json("sweep", "--dry-run", *TPE, *command)["stages"] == []


def test_another_command_is_refused_for_samples_that_tpe_has_yet_to_propose(hop):
    job = hop.start("sweep", *TPE, "--samples", 12, "--slots", 1, "--", "sh", "-c", "sleep 300", "{x}")
    said = hop.refused("sweep", "--after", job, "--from", job, "--", "true")
    assert f"TPE has yet to propose some parameters of job {job}" in said
