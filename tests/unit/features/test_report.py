"""Tasks and settings are ranked and drawn, and advice is given from samples of the GPUs."""

import json
import math
import re
import statistics

import pytest

from gpuhop.features.report import charts, usage
from gpuhop.features.report.best import Goal
from gpuhop.features.report.groups import Groups
from gpuhop.features.report.rows import Row
from gpuhop.features.report.sweep import Sweep
from gpuhop.remote.jobdir.journal import TaskStatus
from gpuhop.remote.jobdir.spec import Job, Settings
from gpuhop.remote.runner.coordinator.usage_log import UsageLog
from gpuhop.remote.runner.messages import GpuSample, UsageSample


def row(task, metrics, state="succeeded", job="", **parameters):
    return Row(TaskStatus(task, state, 1, 0, 1.0, ""), parameters, "", metrics, job=job)


def best(sort=(), objective=None, **columns):
    rows = [row(n, {name: values[n] for name, values in columns.items() if values[n] is not None}) for n in range(3)]
    found = Sweep(rows, sort, (), objective).best
    return found and (found.goal.title, found.rows[0].status.task)


def test_the_best_is_by_a_result_and_not_by_a_setting():
    assert best(val_precision=[16] * 3, loss_scale=[1, 2, 3], loss=[math.nan, 2, 1]) == ("lowest loss", 2)
    assert best(loss=[1, 2, 3], test_acc=[1, 2, 3], valAcc=[1, 3, 2]) == ("highest valAcc", 1)
    assert (best(speed=[1, 3, 2]), best(["-speed"], speed=[1, 3, 2])) == (None, ("highest speed", 1))
    assert best(loss_bbox=[1, 2, 3], loss=[3, 2, 1]) == ("lowest loss", 2)
    assert best(val_acc=[1, None, None], loss=[3, 1, 2]) == ("lowest loss", 1)


def test_the_best_is_by_sort_and_then_by_the_objective():
    columns = {"val_loss": [1, 2, 3], "Top Speed": [2, 3, 1], "max:acc": [1, 2, 3]}
    objective = Goal("top_speed", False, "minimize")
    assert best([], objective, **columns) == ("lowest Top Speed", 2)
    assert best(["-top speed"], objective, **columns) == ("lowest Top Speed", 2)
    assert best(["val_loss"], objective, **columns) == ("lowest val_loss", 0)
    assert best(["max:acc"], objective, **columns) == ("highest max:acc", 2)
    assert best([], Goal("absent", True, "maximize"), **columns) is None


def test_the_table_keeps_the_loss_among_its_parts():
    parts = {f"head{n}.loss_part": n for n in range(14)}
    assert Sweep([row(0, {"loss": 3, **parts, "Test acc": 1, "acc": 1})]).by_interest()[:3] == [
        "Test acc",
        "loss",
        "head13.loss_part",
    ]


def ranked(rows, commands=()):
    groups = Groups(rows, ["seed"], ["loss"], Goal("loss", False, "name"), dict(commands))
    return [(group.label, group.to_json()["count"], group.metrics.get("loss")) for group in groups.ranked]


def test_a_setting_with_a_missing_seed_ranks_below_the_complete_ones():
    results = {
        "lucky": [0.1, "pruned"],
        "nan": [0.0, math.nan],
        "worse": [4, 6],
        "good": [1, 3],
        "lost": ["failed"] * 2,
    }
    rows = [
        row(0, {"loss": 0.0}, each, lr=lr, seed=str(seed))
        if isinstance(each, str)
        else row(0, {"loss": each}, lr=lr, seed=str(seed))
        for lr, seeds in results.items()
        for seed, each in enumerate(seeds)
    ]
    found = ranked(rows)
    assert [each[:2] for each in found] == [
        ("lr=good", 2),
        ("lr=worse", 2),
        ("lr=lucky", 1),
        ("lr=nan", 2),
        ("lr=lost", 0),
    ]
    assert (found[0][2], found[2][2]) == (pytest.approx((2, statistics.stdev([1, 3]), 2)), (0.1, None, 1))


def test_a_seed_that_the_user_has_withdrawn_does_not_count_against_its_setting():
    rows = [row(0, {"loss": 2}, lr="a", seed="0"), row(1, {"loss": 1}, lr="b", seed="0")]
    assert ranked([*rows, row(2, {}, "cancelled", lr="b", seed="1")])[0][0] == "lr=b"
    groups = Groups(
        [*rows, row(2, {}, "pruned", lr="b", seed="1")], ["seed"], ["loss"], Goal("loss", False, "name"), {}
    )
    assert groups.describe_passed_over("j").endswith("with 1 pruned. To complete it: gpuhop resume j --task 2")


def test_jobs_are_pooled_only_if_they_run_the_same_command_on_other_seeds():
    first = [row(0, {"loss": 1}, job="a", lr="1", seed="0"), row(1, {}, "failed", "a", lr="1", seed="1")]
    more = [row(0, {"loss": 3}, job="b", lr="1", seed="1")]
    assert [each[:2] for each in ranked(first + more, {"a": ["x"], "b": ["x"]})] == [("lr=1", 2)]
    assert [each[0] for each in ranked(first + more, {"a": ["x"], "b": ["y"]})] == ["lr=1 in job b", "lr=1 in job a"]
    assert len(ranked([first[0], first[0]._replace(job="b")])) == 2


@pytest.mark.parametrize("xs", [["1e-5", "0.1", "3e-3"], ["adam", "sgd", "1"], ["0", "1", "nan"], ["-1", "0", "1e308"]])
def test_any_parameter_can_be_an_axis(xs):
    drawn = charts.scatter("t", [charts.Dot("task", x, y) for y, x in enumerate(xs)], str)
    assert len(set(re.findall(r'd="M(\d+),[\d.]+h0"', drawn))) == 3


@pytest.mark.parametrize("values", [[1.0], [0.0, 0.0], [math.nan, 1e308], [1e-320, 2e-320], [1e-9, math.inf, 1e9]])
def test_odd_values_can_be_drawn(values):
    assert "nan" not in charts.curves("t", [charts.Curve("a", list(enumerate(values)))], str, str)


def test_a_timeline_of_many_tasks_is_small_and_keeps_a_failure():
    spans = [charts.Span(n, n + 1, "task", "bad" if n == 7777 else "good") for n in range(10_000)]
    drawn = charts.timeline({"GPU 0": spans}, 10_000, str)
    assert (drawn.count("<rect") < 600, drawn.count('class="bad"')) == (True, 1)


def assess(tmp_path, cards, samples=5, cost=None, kind="sweep", **options):
    """Each card is its percent, megabytes and tasks."""
    log = UsageLog(str(tmp_path / "usage.jsonl"))
    rows = [GpuSample(str(n), percent, megabytes, 80_000, tasks) for n, (percent, megabytes, tasks) in enumerate(cards)]
    for _ in range(samples):
        log.add("", UsageSample(rows, is_busy=None, is_held=False, seconds=10.0))
    log.close()
    readings = usage.parse(map(json.loads, (tmp_path / "usage.jsonl").read_text().splitlines()), "0.1", "")
    return usage.assess(readings, ["0.1"], Job("id", "n", kind, 0, 100, {}, "."), Settings(**options), cost)


@pytest.mark.parametrize(
    ("cards", "options", "advice"),
    [
        ([(20, 8000, 1)], {}, "--per-gpu 4"),
        ([(20, 30_000, 1)], {}, "--per-gpu 2"),
        ([(30, 8000, 2)], {"per_gpu": 2}, "--per-gpu 6"),
        ([(20, None, 1)], {}, "if memory allows"),
        ([(20, 70_000, 1)], {}, "--profile"),
        ([(95, 8000, 1)], {}, None),
        ([(20, 8000, 1)], {"share": True}, None),
        ([(95, 8000, 1), (0, 1, 0)], {}, "No task ran there: ask for -g 1"),
        ([(0, 1, 1)], {"kind": "run"}, "-g 0"),
    ],
)
def test_advice(tmp_path, cards, options, advice):
    assert [advice in text for text in assess(tmp_path, cards, **options).advice] == [True] * bool(advice)


@pytest.mark.parametrize(("cards", "samples"), [([(50, 1, 1)], 2), ([(None, None, 1)], 9)])
def test_too_little_is_known_to_say_anything(tmp_path, cards, samples):
    assert assess(tmp_path, cards, samples) is None


def test_a_week_of_samples_is_small_and_prices_idle_time(tmp_path):
    found = assess(tmp_path, [(25, 8000, 1)], samples=7 * 8640, cost=100.0)
    assert (found.gpus[0].seconds, "Idle time cost about $75.00" in found.describe()) == (7 * 86400, True)
    assert len((tmp_path / "usage.jsonl").read_text().splitlines()) < 1000
