"""Metrics are read from logs, and advice from samples of the GPUs."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhop.features.report import charts, usage
from gpuhop.features.report.sweep import Row, Sweep
from gpuhop.remote.host import metrics
from gpuhop.remote.host.metric_lines import LineReader
from gpuhop.remote.jobdir.journal import TaskStatus
from gpuhop.remote.jobdir.spec import Job, Settings
from gpuhop.remote.runner.coordinator.usage_log import UsageLog
from gpuhop.remote.runner.messages import GpuSample, UsageSample


def read(text):
    reader = LineReader()
    return {name: value for line in text.split("\n") for name, value in reader.read(line)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("loss: 0.1 val/acc=91.2% lr=1e-4, top-1:.5.", {"loss": 0.1, "val/acc": 91.2, "lr": 1e-4, "top-1": 0.5}),
        ("[val] epoch: 3 loss: 0.9", {"epoch": 3, "val loss": 0.9}),
        ("Top-1 accuracy: 76.1 Top-5 accuracy: 93.0", {"Top-1 accuracy": 76.1, "Top-5 accuracy": 93}),
        (
            "learning rate: 0.1 error rate: 0.24 Val. Loss: 2",
            {"learning rate": 0.1, "error rate": 0.24, "Val. Loss": 2},
        ),
        ("step:125/1390 val_loss:3.27 train_time:1234ms", {"step": 125, "val_loss": 3.27, "train_time": 1234}),
        ("Epoch 1:  45%|####  | 45/100 [00:01<00:02, 3.1it/s, loss=0.25]", {"loss": 0.25}),
        ("Training: 100%|##| 5/5 [00:01<00:00]", {}),
        ("\x1b[32mloss\x1b[0m: \x1b[1m-2\x1b[0m", {"loss": -2}),
        ("Train Loss: 1 | Val Loss: 2 | tok/s: 12,345", {"Train Loss": 1, "Val Loss": 2, "tok/s": 12345}),
        ("a=1,b=2;c = -inf", {"a": 1, "b": 2, "c": -math.inf}),
        ("loss: tensor(0.5, device='cuda:0') acc=np.float32(0.25)", {"loss": 0.5, "acc": 0.25}),
        ("{'train': {'loss': 1}, 'val': {'loss': '2'}, 'ok': True}", {"train/loss": 1, "val/loss": 2}),
        ("{'loss': tensor(3.), 'epoch': 1.0}", {"loss": 3, "epoch": 1}),
        ('12:30:01 INFO {"a": {"b": 1}, "t": "12:30", "ok": true, "shape": [1, 2]}', {"a/b": 1}),
        ("2026-01-02T12:30:01 INFO:root:loss=0.5 time: 12:30:01 eta=0:01 date=2026-01-02 on=2026/01/02", {"loss": 0.5}),
        ("see https://example.org:8080/run?id=5&x=1 or localhost:6006 or box.lab:22 or train.py:12", {}),
        ("version: 2.1.0 commit=3e4f mode: infer sizes=1,2,3 n=1.5M --lr=0.1 INFO: 5 files", {}),
        ('Traceback (most recent call last):\n  File "a.py", line 3\n    f(dim=1)\nKeyError: 3\nb=2', {"b": 2}),
        ("[rank0]: Traceback (most recent call last):\n[rank0]:     f(dim=1)\n[rank0]: ValueError: n=3", {}),
        ("/a/b.py:12: UserWarning: k=1\n  warn(stacklevel=2)\nnode:12:34 [0] NCCL INFO ring=1", {}),
    ],
)
def test_what_is_a_metric(text, expected):
    assert read(text) == expected


@settings(max_examples=100)
@given(
    st.floats(allow_nan=False),
    st.sampled_from(["x={}", "x: {},", "[x={}]", "{{'x': {}}}"]),
    st.text("{}[]\"':=x1., \\\x1b"),
)
def test_any_number_is_read_back_and_no_text_is_an_error(value, form, noise):
    assert read(form.format(value)) == {"x": value}
    read(noise)


def write_task(folder, log, results=None):
    for name, data in (("logs/0.0.log", log), ("out/0/metrics.json", results)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if data is not None:
            (folder / name).write_bytes(data)


def test_a_huge_log_is_read_in_part_and_says_so(tmp_path):
    write_task(tmp_path, b"first=1\n")
    with (tmp_path / "logs/0.0.log").open("ab") as log:
        log.truncate(20 << 30)  # A hole, which takes no room.
        log.write(b"\rloss=2\rloss=3")
    (found,) = metrics.last_values(str(tmp_path), [(0, 0)], 1 << 20)
    assert (found.metrics, found.is_partial) == ({"first": 1, "loss": 3}, True)


def test_a_line_that_is_cut_gives_no_metric_and_curves_are_thinned(tmp_path):
    write_task(tmp_path, b"".join(b"step=%d val_loss=12345\n" % n for n in range(5000)))
    for most in range(400, 430):
        assert next(metrics.last_values(str(tmp_path), [(0, 0)], most)).metrics == {"step": 4999, "val_loss": 12345}
    points = next(metrics.histories(str(tmp_path), [(0, 0)], ["val_loss"], None))["val_loss"]
    assert (100 < len(points) <= 201, points[0][2], points[-1][2]) == (True, ("step", 0), ("step", 4999))


@pytest.mark.parametrize(
    ("content", "expected", "is_faulty"),
    [
        (b'\xef\xbb\xbf{"val": {"acc": [1, 2]}, "loss": 5, "ok": true}', {"val/acc": 2, "loss": 5}, False),
        (b'[{"loss": 2}, {"loss": 3}]', {"loss": 3}, False),
        (b'{"loss": 2}\r\n{"loss": 3}\r\n{"lo', {"loss": 3}, True),
        (b"[" * 100_000, {"loss": 1}, True),
    ],
    ids=["nested", "list", "cut", "deep"],
)
def test_metrics_json_has_the_last_word(tmp_path, content, expected, is_faulty):
    write_task(tmp_path, b"loss=1\n", content)
    (found,) = metrics.last_values(str(tmp_path), [(0, 0)], None)
    assert (found.metrics, bool(found.fault)) == (expected, is_faulty)


def test_the_best_is_by_a_result_and_not_by_a_setting():
    def best(sort=(), **columns):
        tasks = [TaskStatus(n, "succeeded", 1, 0, 1.0, "") for n in range(3)]
        rows = [Row(task, {}, "", {name: values[task.task] for name, values in columns.items()}) for task in tasks]
        found = Sweep(rows, sort).best
        return found and (found.title, found.rows[0].status.task)

    assert best(val_precision=[16] * 3, loss_scale=[1, 2, 3], loss=[math.nan, 2, 1]) == ("lowest loss", 2)
    assert best(loss=[1, 2, 3], test_acc=[1, 2, 3], valAcc=[1, 3, 2]) == ("highest valAcc", 1)
    assert (best(speed=[1, 3, 2]), best(["-speed"], speed=[1, 3, 2])) == (None, ("highest speed", 1))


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
