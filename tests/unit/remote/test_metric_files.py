"""A task's metrics come from its logs and from its loggers' files. `tests/cli/test_loggers.py` has the real loggers."""

import math
import os

import pytest

from gpuhop.remote.host import metrics
from gpuhop.remote.host.metrics import Attempt, Query
from gpuhop.remote.metrics.divergence import LossCheck
from gpuhop.remote.metrics.log import Log
from gpuhop.remote.metrics.logger_files import LoggerFiles


def write(folder, files):
    for name, data in files.items():
        path = folder / (f"logs/0.{name}.log" if isinstance(name, int) else f"out/0/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def last(folder, attempt=Attempt(0, 0), **query):  # noqa: B008
    return next(metrics.read(str(folder), [attempt], Query(**query)))


def history(folder, name, attempt=0):
    return last(folder, Attempt(0, attempt), curves=[name], with_points=True).histories[name]


def test_a_huge_log_is_read_in_part_and_says_so(tmp_path):
    write(tmp_path, {0: b"first=1\n"})
    with (tmp_path / "logs/0.0.log").open("ab") as log:
        log.truncate(20 << 30)  # A hole, which takes no room.
        log.write(b"\rloss=2\rloss=3")
    found = last(tmp_path, most_bytes=1 << 20)
    assert (found.metrics, found.is_partial) == ({"first": 1, "loss": 3}, True)


def test_a_line_that_is_cut_gives_no_metric_and_curves_are_thinned(tmp_path):
    write(tmp_path, {0: b"".join(b"step=%d val_loss=12345\n" % n for n in range(5000))})
    for most in range(400, 430):
        assert last(tmp_path, most_bytes=most).metrics == {"step": 4999, "val_loss": 12345}
    found = history(tmp_path, "val_loss")
    assert (100 < len(found.points) <= 201, found.counter, found.points[-1].step) == (True, "step", 4999)


def test_a_line_that_is_still_being_printed_waits(tmp_path):
    write(tmp_path, {0: b"loss=2\nloss=1"})
    log = Log(str(tmp_path / "logs/0.0.log"), [])
    assert list(log.read(100, has_ended=False)) == [[("loss", 2)]]
    assert last(tmp_path, Attempt(0, 0, has_ended=False)).metrics == {"loss": 2}
    write(tmp_path, {0: b"loss=2\nloss=1e-3\n"})
    assert list(log.read(100, has_ended=False)) == [[("loss", 0.001)]]


def test_of_too_many_names_the_last_are_kept(tmp_path):
    write(tmp_path, {0: b"".join(b"x%d=1\n" % n for n in range(1300))})
    assert list(last(tmp_path).metrics) == [f"x{n}" for n in range(800, 1300)]


def test_a_short_form_is_offered_only_where_it_is_clear(tmp_path):
    write(tmp_path, {0: b"lm loss: 2\nGenerator acc: 1, Critic acc: 3\nval f1: 1\nbest f1: 2\n"})
    assert last(tmp_path).aliases == ["loss"]


@pytest.mark.parametrize(
    ("name", "content", "expected", "is_faulty"),
    [
        (
            "metrics.json",
            b'\xef\xbb\xbf{"val": {"acc": [1, 2]}, "loss": 5, "ok": true}',
            {"val/acc": 2, "loss": 5},
            False,
        ),
        ("metrics.json", b'[{"loss": 2}, {"loss": 3}]', {"loss": 3}, False),
        ("metrics.json", b'{"loss": 2}\r\n{"loss": 3}\r\n{"lo', {"loss": 3}, True),
        ("metrics.json", b"[" * 100_000, {"loss": 1}, True),
        ("a/b/run.csv", b"\xef\xbb\xbfepoch;loss;acc\r\n1;3;7\r\n2;4;\r\n", {"epoch": 2, "loss": 4, "acc": 7}, False),
        ("result.csv", b"model,loss\nbert,6\n", {"loss": 6}, False),
        ("class_metrics.csv", b"class,loss\ncat,8\ndog,9\n", {"loss": 1}, False),
        ("predictions.csv", b"id,loss\n1,8\n2,9\n", {"loss": 1}, False),
        ("val.jsonl", b'{"lr": 0.1}\n{"step": 1, "loss": 2}\n{"st', {"loss": 1, "step": 1, "val/loss": 2}, False),
        (
            "log.jsonl",
            b'{"split": "val", "loss": 2}\n{"split": "train", "loss": 3}',
            {"loss": 3, "val loss": 2, "train loss": 3},
            False,
        ),
        ("events.out.tfevents.1", b"\x04" + bytes(11) + b"\xff" * 8, {"loss": 1}, True),
        ("wandb/x/run-x.wandb", b"not what it seems", {"loss": 1}, True),
        ("trainer_state.json", b'{"log_history": [{"eval_loss": 2', {"loss": 1}, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_loggers_file_has_the_last_word(tmp_path, name, content, expected, is_faulty):
    write(tmp_path, {0: b"loss=1\n", name: content})
    found = last(tmp_path)
    assert (found.metrics, bool(found.fault)) == (expected, is_faulty)


def test_files_of_an_earlier_attempt_or_job_do_not_outrank_the_log(tmp_path):
    write(tmp_path, {1: b"loss=1\n", "log.csv": b"loss,acc\n9,8\n"})
    os.utime(tmp_path / "out/0/log.csv", (100, 100))
    assert last(tmp_path, Attempt(0, 1, began=200)).metrics == {"loss": 1, "acc": 8}
    assert last(tmp_path, Attempt(0, 1), job_began=200).metrics == {"loss": 1}


def test_a_file_that_is_written_again_gives_only_its_new_records(tmp_path):
    files = LoggerFiles(str(tmp_path / "out/0"))
    write(
        tmp_path, {"metrics.csv": b"step,b\n1,2\n", "checkpoint-1/trainer_state.json": b'{"log_history": [{"c": 1}]}'}
    )
    assert [pairs for _, pairs in files.read()] == [[("step", 1), ("b", 2)], [("c", 1)]]
    write(
        tmp_path,
        {
            "metrics.csv": b"a,step,b\n,1,2\n3,2,\n",
            "checkpoint-2/trainer_state.json": b'{"log_history": [{"c": 1}, {"c": 2}]}',
        },
    )
    assert [pairs for _, pairs in files.read()] == [[("a", 3), ("step", 2)], [("c", 2)]]
    assert list(files.read()) == []
    for value in (1, 2):
        write(
            tmp_path,
            {"metrics.csv": b"step,b\n1,%d\n" % value, "metrics.json": b'{"d": %d, "e": [1, 2]}' % (10**value)},
        )
        assert [pairs[-1 if file.kind == "csv" else 0] for file, pairs in files.read()][:2] == [
            ("b", value),
            ("d", 10**value),
        ]


@pytest.mark.parametrize(
    ("second", "values"),
    [
        (b"Epoch 2\nVal Loss: 7\nEpoch 3\nVal Loss: 8\n", [1, 7, 8]),
        (b"Epoch 1\nVal Loss: 7\n", [7]),
        (b"Val Loss: 7\n", [7]),
    ],
    ids=["from a checkpoint", "from the start", "no counter"],
)
def test_a_curve_goes_on_across_attempts(tmp_path, second, values):
    write(tmp_path, {0: b"Epoch 1\nVal Loss: 1\nEpoch 2\nVal Loss: 0\n", 1: second})
    found = history(tmp_path, "loss/validation", attempt=1)
    assert ([point.value for point in found.points], found.lowest) == (values, min(values))


@pytest.mark.parametrize(
    ("reports", "name"),
    [
        ([{"loss": math.nan}], "loss"),
        ([{"val_loss": math.inf}] * 2, "val_loss"),
        ([{"val_loss": math.inf, "loss_clip": math.inf, "prev_loss": math.inf}], None),
        ([{"loss": 1, "val_loss": 1}, {"val_loss": math.nan}], "val_loss"),
        ([{"train_mse": 1}, {"train_mse": math.nan}], "train_mse"),
        ([{"loss": 1, "val_loss": math.nan}], None),
        ([{"best_loss": math.inf, "loss_scale": math.inf, "grad_norm": math.nan}], None),
        ([{"loss": math.nan}, {"loss": 1}], None),
    ],
)
def test_which_loss_has_diverged(reports, name):
    check = LossCheck()
    for report in reports:
        check.add(list(report.items()))
    assert (check.fault and check.fault[0]) == name
