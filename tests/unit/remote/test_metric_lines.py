"""The lines here are made up, in the forms that real logs have. Those in ../shared are read where they are at hand."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhop.remote.metrics.lines import LineReader

FAULTS = Path(__file__).parents[4] / "shared/faults/logs"


def read(text, *patterns):
    reader = LineReader(patterns)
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
        ("Epoch 1:  45%|####  | 45/100 [00:01<00:02, 3.1it/s, loss=0.25]", {"Epoch": 1, "loss": 0.25}),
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
    st.text("{}[]()|\"':=x1e.,/%- \n\\\x1b\ue001"),
)
def test_any_number_is_read_back_and_no_text_is_an_error(value, form, noise):
    assert read(form.format(value)) == {"x": value}
    read(noise)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("iter 7/ 90 | lm loss: 2.5E+00 | grad norm: 1.5 |", {"iter": 7, "lm loss": 2.5, "grad norm": 1.5}),
        ("Generator Loss: 3, Critic Loss: 4", {"Generator Loss": 3, "Critic Loss": 4}),
        ("g loss=3, d loss=4", {"g loss": 3, "d loss": 4}),
        ("trial score=3", {"score": 3}),
        ("step 5: train loss 1.5, val loss 2.5", {"step": 5, "train loss": 1.5, "val loss": 2.5}),
        ("| epoch 003 | loss 5.2 | wps 900 | gnorm 0.7", {"epoch": 3, "loss": 5.2, "wps": 900, "gnorm": 0.7}),
        ("wandb:   val_loss 0.25", {"val_loss": 0.25}),
        ("Epoch 4: Val acc is 91.5%", {"Epoch": 4, "Val acc": 91.5}),
        ("9 epoch, LOSS 1.5", {"epoch": 9, "LOSS": 1.5}),
        ("Final test accuracy: 0.9", {"Final test accuracy": 0.9, "test accuracy": 0.9}),
        ("Accuracy of the network on the 500 test images: 54 %", {"Accuracy": 54, "test Accuracy": 54}),
        ("Accuracy: 97/100 (97%)", {"Accuracy": 97}),
        ("Epoch: [2][10/50]\tLoss 9.0 (0.5)\tAcc@1 0.0 (70.5)", {"epoch": 2, "Loss": 0.5, "Acc@1": 70.5}),
        ("loss: 0.5 (0.6) acc: 0.9 (0.02)", {"loss": 0.6, "acc": 0.9}),
        ("Iter(train) [ 30/500]  eta: 1 day, 2:03:04  lr: 0.1", {"iter": 30, "lr": 0.1}),
        ("Iter(val) [5/5]  mIoU: 60", {"val iter": 5, "mIoU": 60, "val mIoU": 60}),
        (
            "train Loss: 1 Acc: 2\nval Loss: 3 Acc: 4",
            {"train Loss": 1, "train Acc": 2, "val Loss": 3, "val Acc": 4, "Acc": 4},
        ),
        ("Validation results:\n  F1: 0.5\n\nF1: 0.7", {"F1": 0.7, "Validation F1": 0.5}),
        ("val_acc=0.5\nNew best model, val_acc=0.9", {"val_acc": 0.5, "best val_acc": 0.9}),
        ("epoch=9\nLoaded the model from epoch 4\nBest epoch: 4, acc: 1", {"epoch": 9, "Best epoch": 4, "best acc": 1}),
        ("mAP=0.5\nclass 3 mAP: 0.1\nAccuracy of cat: 7", {"mAP": 0.5, "cat": 7}),
        ("mAP@0.5:0.95: 0.4 top 5 acc: 0.9", {"mAP@0.5:0.95": 0.4, "top 5 acc": 0.9}),
        (" Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = 0.61", {"AP50": 0.61}),
        ("WARNING:root:loss=0.5", {"loss": 0.5}),
        ("acc=1\nWARNING the entry was dropped: {'acc': 0.4}", {"acc": 1}),
        ("so we let y = 7, and the area is B = 49\nfound 12 files in 3 folders\nnumpy==2.1", {}),
        ("train/val loss: 0.5/0.6", {}),
        ("run=0.01.e10", {}),
        ("Validation score: 0.3\nTest: 0.5", {"Validation score": 0.3, "Test": 0.5}),
        ("Validation accuracy at step 100: 0.8", {"step": 100, "Validation accuracy": 0.8}),
        ("epoch 11 val_loss: 0.6 (best: 0.4 at epoch 1)", {"epoch": 11, "val_loss": 0.6, "best": 0.4, "best epoch": 1}),
        ("t.py: error: invalid float value: '1)'", {}),
        ("val_loss=0.5, previous val_loss=0.6", {"val_loss": 0.5, "previous val_loss": 0.6}),
        ("val_loss: inf -> 0.5", {"val_loss": 0.5}),
        ("Loss after epoch 3: 0.5", {"epoch": 3, "Loss": 0.5}),
        ("step=9\nLoss for final step: 0.5.", {"step": 9, "Loss": 0.5}),
        ("TPU available: False, using: 0 TPU cores\nsampling: 12 ms", {"sampling": 12}),
        ("`Trainer.fit` stopped: `max_epochs=5` reached.", {}),
        ("[rank: 0] Received SIGTERM: 15\nSystemExit: 0", {}),
        ("Epoch 2: 100%|##| 3/3 [00:00<00:00, 2.1it/s, v_num=0, val_loss=0.3]", {"Epoch": 2, "val_loss": 0.3}),
        ("/env/site-packages/a/loop.py:32: The number of batches is smaller than Trainer(log_every=50).", {}),
        ("/env/site-packages/a/loop.py:32: loss=0.5, time per batch=3", {"loss": 0.5, "batch": 3}),
        ("[loss=0.3]/env/site-packages/a/loop.py:32: The number of batches is below n=50.", {"loss": 0.3}),
        ("Loss: 0.5 || /lib/python3.9/a.py:2: UserWarning: k=1", {"Loss": 0.5}),
    ],
)
def test_names_counters_means_and_prose(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "epoch  train_loss  valid_loss  time\n0   1.5   2.5   00:12\n1   0.5   0.7   00:11",
            {"epoch": 1, "train_loss": 0.5, "valid_loss": 0.7},
        ),
        ("epoch,loss\n3,0.25", {"epoch": 3, "loss": 0.25}),
        (
            "Class   Box(P   mAP50)   Mask(P   mAP50)\nall   1   2   3   4\ncat   5   6   7   8",
            {"P": 1, "mAP50": 2, "Mask P": 3, "Mask mAP50": 4},
        ),
        (
            "Epoch   box_loss\n/a.py:1: UserWarning: x\n  code(a=1)\n  3/9   0.5: 100%|##| 4/4 [00:01<00:00, 3.1it/s]",
            {"Epoch": 3, "box_loss": 0.5},
        ),
        ("|  AP  | AP50 |\n|:---:|:---:|\n| 6.5 | 12.9 |", {"AP": 6.5, "AP50": 12.9}),
        ("| Class | IoU |\n| road | 99.1 |\n| 2 | 3.5 |", {}),
        (
            "| split | loss | acc |\n| train | 1 | 2 |\n| val | 3 | 4 |",
            {"train loss": 1, "train acc": 2, "val loss": 3, "val acc": 4},
        ),
        ("| rollout/   |    |\n|    reward  | 8.5 |\n| fps | 3 |", {"rollout/reward": 8.5, "fps": 3}),
        ("┃ Test metric ┃ DataLoader 0 ┃\n│   test/f1   │   0.75   │", {"test/f1": 0.75}),
        (
            "   precision   recall  f1-score  support\n 0  0.1  0.2  0.3  9\naccuracy     0.8   20\nmacro avg  0.4  0.5  0.6  20",
            {"accuracy": 0.8, "macro avg precision": 0.4, "macro avg recall": 0.5, "macro avg f1-score": 0.6},
        ),
        ("Class   R   mAP@.5 mAP@.5:.95\nall   1   2   3", {"R": 1, "mAP@.5": 2, "mAP@.5:.95": 3}),
        ("computing the loss\n1 2 3", {}),
    ],
)
def test_tables(text, expected):
    assert read(text) == expected


def test_the_zero_that_hugging_face_logs_for_nan_is_nan():
    assert math.isnan(read("{'loss': 0.0, 'grad_norm': nan}")["loss"])
    assert read("{'loss': 0.0, 'grad_norm': 0.0}")["loss"] == 0


def test_a_pattern_adds_metrics_and_outranks_what_is_found_without_it():
    patterns = (r"~~ (?P<step>\d+) (?P<score>\S+)", r"loss=\S+ smoothed=(?P<loss>\S+)")
    assert read("~~ 3 0.5%\n~~ 4 none\nloss=1 smoothed=2\nloss=9", *patterns) == {
        "step": 4,
        "score": 0.5,
        "smoothed": 2,
        "loss": 2,
    }


def test_a_redrawn_bar_and_a_doubled_line_are_no_new_reports():
    reader = LineReader()
    bar = "Epoch {}: 50%|#  | {}/9 [00:01<00:02, 3.1it/s, val_loss={}]"
    lines = [bar.format(*each) for each in [(1, 1, 0.5), (1, 2, 0.5), (1, 9, 0.4), (2, 1, 0.4)]]
    lines += ["epoch=3 val_loss=0.3"] * 2 + ["val_loss=0.2"] * 2
    assert [value for line in lines for name, value in reader.read(line) if name == "val_loss"] == [
        0.5,
        0.4,
        0.3,
        0.2,
        0.2,
    ]


@pytest.mark.parametrize(
    ("frames", "reports"),
    [
        (["Epoch {}/4", "9/9 [=====] - 1s 5ms/step - loss: 2.3 - val_acc: 0.1"], 4),
        (["Epoch {}: 11%|#  | 1/9 [00:01<00:02, 3.1it/s, val_acc=0.1]"] * 3, 3),
    ],
    ids=["Keras", "Lightning"],
)
def test_a_task_that_is_stuck_still_reports_each_epoch_in_its_bar(frames, reports):
    reader = LineReader()
    found = [name for epoch in range(4) for frame in frames for name, _ in reader.read(frame.format(epoch))]
    assert found.count("val_acc") == reports


@pytest.mark.skipif(not FAULTS.exists(), reason="the shared inputs are not at hand")
def test_the_inputs_that_the_first_release_misread():
    rows = [line.split("\t") for line in (FAULTS / "expected.tsv").read_text().splitlines()]
    cases = [(row[0], json.loads(row[2].replace("TABLE:", ""))) for row in rows if row[1:2] == ["report"]]
    assert len(cases) == 9
    for name, expected in cases:
        found = read((FAULTS / name).read_text())
        assert {metric: found.get(metric) for metric in expected} == expected, name
