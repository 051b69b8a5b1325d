"""The logs here are made up. The real ones in ../shared are read where they are at hand."""

import gzip
import io
from pathlib import Path

import pytest

from gpuhop.features.why import environment_diff, log_file
from gpuhop.remote.checks.findings import CODES
from gpuhop.remote.diagnosis import root_cause, rules

SAMPLES = Path(__file__).parents[4] / "shared/samples"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="the samples are not at hand")

STEPS = "".join(f"step {number} loss 2.5\n" for number in range(10))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
TIMEOUT = "[rank0]:[E1 06:24:44 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL\n"
SCANCEL = "slurmstepd: error: *** JOB 1 ON n CANCELLED AT 2026-01-01T00:00:00 ***\n"
WRAPPER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"


def crash(exception, prefix="", top="<module>"):
    frames = [("train.py", top), *[("/env/site-packages/torch/nn/module.py", f"call{n}") for n in range(9)]]
    rows = ["Traceback (most recent call last):"]
    rows += [row for path, name in frames for row in (f'  File "{path}", line 7, in {name}', "    go()")]
    return "".join(f"{prefix}{row}\n" for row in [*rows, *exception.splitlines()])


def why(log):
    return root_cause.diagnose(log_file.blocks(io.BytesIO(log if isinstance(log, bytes) else log.encode())))


@pytest.mark.parametrize(
    "rule", {id(p.rule): p.rule for p in rules.patterns()}.values(), ids=lambda rule: f"{rule.cause}-{rule.weight}"
)
def test_each_rule_takes_its_example(rule):
    assert rules.match(rule.example, rules.patterns())[0] is rule
    assert why(rule.example).cause == ("none" if rule.weight == "hint" else rule.cause)


def test_rules_are_quick_to_rule_out_and_every_cause_has_words():
    assert [pattern.source for pattern in rules.patterns() if len(pattern.key) < 4] == []
    assert all(map(rules.default_text, CODES.values()))


CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
CASES = {
    "the rank that died first": (
        crash("KeyError: 'x'", "[rank2]: ") + STEPS * 30 + TIMEOUT + crash(WRAPPER),
        "python-exception",
    ),
    "under a wrapper": (crash(OOM, "[rank1]: ") + crash(WRAPPER), "cuda-oom"),
    "under Dynamo": (crash(f"torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\n{OOM}"), "cuda-oom"),
    "under Ray": (
        crash(
            "ray.exceptions.RayTaskError(OSError): ray::f()\n"
            + '  File "a.py", line 1, in f\n    g()\nOSError: [Errno 28] No space left on device'
        ),
        "disk-full",
    ),
    "after a harmless one": (crash("KeyError: 1", top="f") + CHAIN + crash(OOM), "cuda-oom"),
    "killed, then missed": (
        crash("RuntimeError: Connection closed by peer") + crash(WRAPPER) + "  exitcode  : -9 (pid: 7)\n",
        "host-oom",
    ),
    "a hang until the limit": (
        TIMEOUT + "slurmstepd: error: *** JOB 1 ON n CANCELLED AT 1 DUE TO TIME LIMIT ***\n",
        "nccl-timeout",
    ),
    "buffered output comes later": (crash(OOM) + STEPS, "cuda-oom"),
    "a script says it is done": (crash(OOM) + "Training finished\n", "cuda-oom"),
    "an optional import, then a bug": ("No module named 'apex'\n" + crash("ValueError: bad"), "python-exception"),
    "a warning explains": (
        "x.py:1: UserWarning: The NVIDIA driver on your system is too old\n"
        + crash("RuntimeError: No CUDA GPUs are available"),
        "driver-mismatch",
    ),
    "a real carriage return": ("/usr/bin/env: 'python3\r': No such file or directory\n", "crlf"),
    "after a progress bar": ("\r 10%|#| 1/9\r 20%|##| 2/9 [00:01]Killed\n", "host-oom"),
    "Hydra, W&B and a script's last words": (
        "Error executing job with overrides: []\n" + crash(OOM, top="main") + "wandb: epoch 3\n" * 5 + "Job finished\n",
        "cuda-oom",
    ),
    "a full buffer comes later": (crash(OOM) + STEPS * 40 + "Job finished\n", "cuda-oom"),
    "Ctrl-C": (
        "Exception in thread T:\n" + crash("Exception: backend is gone", top="run") + crash("KeyboardInterrupt"),
        "cancelled",
    ),
    "counters": ("Double Bit ECC : 0\nMemoryError: 1\nError: 2.9%\n12 passed, 0 FAILED\n", "none"),
    "recovered": (crash(OOM, top="train_step") + STEPS, "none"),
    "retried": (f"{OOM}; retrying with a smaller batch\n", "none"),
    "a requeue that went on": (
        "*** JOB 1 ON n CANCELLED AT 1 DUE TO PREEMPTION ***\n" + STEPS + "Training complete\n",
        "none",
    ),
    "ignored at exit": (
        STEPS + "Exception ignored in: <function f>\n" + crash("BrokenPipeError: [Errno 32]", top="__del__"),
        "none",
    ),
    "a warning's traceback": (
        crash("torch._dynamo.exc.Unsupported: x", "W0101 10:00:00.1 7 torch/_dynamo/convert_frame.py:9] "),
        "none",
    ),
    "its own source": (
        'try:\n    go()\nexcept RuntimeError:\n    # CUDA out of memory\n    raise RuntimeError("CUDA is required")\nprint("NCCL error")\n',
        "none",
    ),
    "a metric": ("test error: 0.12\nmean squared Error 3\n", "none"),
    "empty": ("", "none"),
    "a module whose name has a digit": (crash("sqlite3.OperationalError: no such table"), "python-exception"),
    "scancel, and what it breaks": (STEPS + SCANCEL + crash("RuntimeError: the worker is gone"), "cancelled"),
    "scancel, and then a kill": (STEPS + SCANCEL + "srun: error: n1: task 0: Killed\n", "cancelled"),
    "a crash, and then scancel": (crash(OOM) + SCANCEL, "cuda-oom"),
    "a step that srun cancels": ("srun: error: n1: task 3: Exited with exit code 2\n" + SCANCEL, "unknown"),
    "the time limit's own signal": (
        crash("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15")
        + "slurmstepd: error: *** JOB 1 ON n CANCELLED AT 1 DUE TO TIME LIMIT ***\n",
        "time-limit",
    ),
    "a second run that lacks the first's file": (crash(OOM) + crash("FileNotFoundError: last.pt"), "cuda-oom"),
    "a slow rank is no second run": ("loading data\n" + crash(OOM, "[rank1]: ") + "loading data\n", "cuda-oom"),
    "nor is a script's last line": ("Job 7 on n1\n" + crash(OOM) + "Job 7 on n1\n", "cuda-oom"),
    "a download that worked at last": ("Temporary failure in name resolution, retrying\n" + STEPS, "none"),
    "pip without a network": (
        "WARNING: Retrying after 'NewConnectionError: Temporary failure in name resolution'\n"
        "ERROR: No matching distribution found for torch\n",
        "no-network",
    ),
    "a local server is not the network": (
        crash(
            "requests.exceptions.ConnectionError: HTTPConnectionPool(host='localhost', port=80): Max retries exceeded"
        ),
        "python-exception",
    ),
    "a NaN that was skipped": ("NaN loss, skipping the batch\n" + STEPS + "stop_on_nan: False\n", "none"),
    "a NaN that ended it": (STEPS + crash("ValueError: Loss is NaN"), "diverged"),
    "no cause given": (STEPS + crash(WRAPPER), "unknown"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_cause_however_the_log_is_dressed(name):
    log, cause = CASES[name]
    dressed = [
        log.encode(),
        gzip.compress(log.encode()),
        log.encode("utf-16"),
        b"\xff\x80\n" + log.replace("\n", "\r\n").encode(),
    ]
    for prefix in ("\x1b[31m", "2026-01-02T03:04:05.678Z ", "(Worker pid=12) ", " 3: "):
        dressed.append("".join(f"{prefix}{row}\n" for row in log.split("\n")).encode())
    assert [why(each).cause for each in dressed] == [cause] * len(dressed)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("loading data\n" + crash(OOM) + "loading data\nbuilding\n", "none"),
        (crash(OOM) + crash("KeyError: 1"), "python-exception"),
        ("loading data\n" + crash(OOM) + "loading data\n" + SCANCEL, "cancelled"),
    ],
)
def test_the_last_of_several_runs_counts(log, cause):
    assert why(log).cause == cause


def test_earlier_runs_are_listed():
    found = why("loading data\n" + crash(OOM) + "loading data\n" + crash("KeyError: 1"))
    assert (found.cause, [run["cause"] for run in found.more["earlier_runs"]]) == ("python-exception", ["cuda-oom"])


def test_ranks_are_folded_and_a_traceback_is_cut_down():
    ranks = [crash(OOM, f"[rank{rank}]: ").splitlines(keepends=True) for rank in (0, 1, 2, 5)]
    log = "".join(row for rows in zip(*ranks, strict=True) for row in rows)
    found = why(log)
    assert found.summary == "The GPU ran out of memory (ranks 0-2, 5)."
    assert [line.text for line in found.evidence] == [ranks[0][n].rstrip() for n in (1, 2, 19, 20, 21)]
    assert all(log.splitlines()[line.number - 1] == line.text for line in found.evidence)


@pytest.mark.parametrize("filler", ["waiting for rank 2\n", "x" * 19])
@pytest.mark.slow
def test_a_cause_deep_inside_a_large_log(filler):
    found = why(filler * 300_000 + "\n" + crash(OOM) + filler * 300_000 + "\n" + TIMEOUT)
    assert (found.cause, found.evidence[-1].number) == ("cuda-oom", filler.count("\n") * 300_000 + 23)


def record(level, name, thread, *more):
    rows = [*more, "Time: 2026-01-01T00:00:00", f"Process=9; Thread={thread}; GPU=0; Handle=NULL; StreamId=NULL."]
    return f"{level}! CuDNN (v90100 70) function {name}() called:\n" + "".join(
        f"{level.lower()}! {row}\n" for row in rows
    )


def test_a_cudnn_log():
    fault = record("E", "cudnnBackendExecute", 1, "    Error: CUDNN_STATUS_BAD_PARAM; Reason: x == NULL")
    log = record("I", "cudnnCreate", 1) + record("I", "cudnnCreate", 2) + fault + record("I", "cudnnGetErrorString", 1)
    found = why(log)
    assert (found.cause, [line.number for line in found.evidence]) == ("cudnn-error", [8])
    summary = found.more["cudnn"]
    assert (summary["version"], summary["calls"], summary["errors"][0]["reason"]) == (
        "9.1.0",
        {"cudnnCreate": 2, "cudnnGetErrorString": 1},
        "x == NULL",
    )
    assert [thread["last_call"] for thread in summary["threads"]] == ["cudnnGetErrorString", "cudnnCreate"]
    assert why(log + record("I", "cudnnBackendExecute", 1)).cause == "none"


def test_the_advice_for_a_file_names_no_job():
    fixes = [rules.default_text(p.rule.cause)[1] for p in rules.patterns()] + [
        p.rule.fix or "Go on" for p in rules.patterns()
    ]
    filled = {root_cause.fill_advice(fix.replace("{package}", "x"), {}) for fix in fixes}
    assert [fix for fix in filled if "{" in fix or "gpuhop resume" in fix or len(fix) < 5] == []


@needs_samples
def test_the_inputs_that_it_once_misread():
    folder = SAMPLES.parent / "faults/logs"
    rows = [row.split("\t") for row in (folder / "expected.tsv").read_text().splitlines() if row.startswith("why")]
    assert {row[0]: why((folder / row[0]).read_bytes()).cause for row in rows} == {row[0]: row[2] for row in rows}


@needs_samples
def test_the_real_samples():
    rows = [row.split("\t") for row in (SAMPLES / "logs/labels.tsv").read_text().splitlines() if row[0] != "#"]
    assert {name: why((SAMPLES / "logs" / name).read_bytes()).cause for name, *_ in rows} == {
        name: cause for name, cause, _ in rows
    }
    assert [why(path.read_bytes()).more["cudnn"]["version"] for path in sorted(SAMPLES.glob("cudnn/*.log"))] == [
        "8.9.7",
        "9.8.0",
    ]
    a, b = (environment_diff.parse((SAMPLES / f"env/00{n}.txt").read_text()) for n in (1, 2))
    assert environment_diff.differences(a, b, False)[:2] == [
        {"key": "PyTorch version", "a": "2.9.1+cu128", "b": "2.2.2"},
        {"key": "CUDA used to build PyTorch", "a": "12.8", "b": None},
    ]
