"""`check`, the checks before a job, `why` and `env`, through the command."""

import json
import subprocess

import pytest

from harness import BIN, card, until

pytestmark = [pytest.mark.runner, pytest.mark.slow]

TOKEN = "hf_" + "AbCdEfGhIjKlMnOpQ" * 2


def fake_torch(hop, cuda, architectures=(), triton="3.5.1"):
    hop.write("lib/torch/version.py", f"__version__ = '2.6.0'\ncuda: 'str' = {cuda!r}\nhip = None\n")
    body = f"class cuda:\n    get_arch_list = lambda: {list(architectures)}\n    is_available = lambda: False\n"
    hop.write("lib/torch/__init__.py", f"from . import version\n__version__ = '2.6.0'\ncompile = None\n{body}")
    hop.write(f"lib/triton-{triton}.dist-info/METADATA", "")
    hop.write("train.py", "import torch\ntorch.compile\nprint('ran')\n")
    hop.env["PYTHONPATH"] = str(hop.cwd / "lib")


def test_one_empty_shard_stops_a_job_before_any_gpu_is_taken(hop):
    hop.gpus(1)
    for number, content in enumerate(["tokens", "", "tokens"]):
        hop.write(f"data/train_{number:06}.bin", content)
    assert "data/train_000001.bin: it is empty" in hop.refused("run", "--data", "data", "--", "true")
    assert not (hop.folder / "locks").exists()
    hop("run", "--data", "data", "--allow", "empty-file", "--", "true")
    hop("run", "--data", "data", "--no-check", "--", "true")
    found = hop.json("check", "data", code=1)
    assert (found["ok"], [tuple(each.values())[:3] for each in found["findings"]]) == (
        False,
        [("data/train_000001.bin", "error", "empty-file")],
    )
    assert hop.json("check", "data", "--allow", "empty-file") == {"ok": True, "findings": []}
    assert "empty-file" in hop("check", code=1).stdout


def test_what_prepare_makes_is_checked_and_made_again(hop):
    options = ["--prepare", 'echo x > data/a.bin; printf "$B" > data/b.bin', "--data", "data", "--", "touch", "ran"]
    assert "data/b.bin: it is empty" in hop.json("run", *options, code=1)["reason"]
    assert hop.json("why")["cause"] == "corrupt-data"
    hop("run", "-e", "B=tokens", *options)


@pytest.mark.parametrize(
    ("content", "command", "words"),
    [
        ("def f(:\n", "python3 -u s", "line 1: invalid syntax"),
        ("echo a\r\n", "bash s", "perl -pi"),
        ("#!/usr/bin/env python3\r\n", "./s", "Windows line endings"),
        ("#!/bin/sh\n", "./s", "chmod +x"),
        ("", "python3 typo.py", "no such file"),
        ("", "torchrun --nproc_per_node 2 typo.py", "no such file"),
    ],
)
def test_a_fault_in_what_will_certainly_run(hop, content, command, words):
    hop.write("s", content)
    assert words in hop.refused("run", "--", *command.split())


def test_a_fault_in_what_may_not_run_is_no_error(hop):
    hop.write("unused.py", "def f(:\n")
    hop.write(
        "ok.py",
        "try:\n    import apex\nexcept ImportError:\n    pass\nimport sys\nsys.path.append('lib')\nimport mine\n",
    )
    hop.write("lib/mine.py", "def later():\n    import absent\n")
    assert ".py:" not in hop("run", "--", "python3", "ok.py").stderr
    hop.write("pk/__init__.py", "from . import paths")
    hop.write("pk/paths.py", "from sys import path\npath.append('lib')")
    hop.write("by_package.py", "import pk\nimport mine")
    hop("run", "--", "python3", "by_package.py")
    hop("run", "--setup", "echo pass > made.py", "--", "python3", "made.py")
    hop.write("jobs", "python3 ok.py\npython3 unused.py\n")
    done = hop("sweep", "--json", "-f", "jobs", code=1)
    assert (json.loads(done.stdout)["tasks"]["succeeded"], "warning: unused.py" in done.stderr) == (1, True)


def test_tokens_and_a_fixed_gpu(hop):
    hop.gpus(2)
    hop.write("notes.md", TOKEN)
    hop.write("a.py", "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n")
    said = hop("run", "--snapshot", "--", "python3", "a.py").stderr
    assert ("[token]" in said, "[fixed-gpu]" in said, TOKEN in said) == (True, True, False)
    assert "[fixed-gpu]" in hop.refused("sweep", "-g", 2, "-p", "n=1,2", "--", "python3", "a.py", "{n}")
    hop.write("a.py", f"KEY = '{TOKEN}'")
    assert "--allow token" in hop.refused("run", "--snapshot", "--", "python3", "a.py")


def test_imports_and_syntax_are_judged_by_the_jobs_python_after_setup(hop):
    hop.write("json.py", "")
    hop.write("train.py", "open('ran', 'w')\nimport helper\n")
    hop.write("helper.py", "import os\nfrom brotli_x.sub import y\n")
    done = hop("run", "--", "python3", "train.py", code=1)
    assert "helper.py: line 2 imports brotli_x" in done.stderr
    assert (hop.json("why")["cause"], (hop.cwd / "ran").exists()) == ("missing-module", False)
    hop("resume", hop.status()["id"], "--allow", "missing-module", code=1)
    assert hop.json("why")["evidence"][-1]["text"] == "ModuleNotFoundError: No module named 'brotli_x'"
    hop.write("lib/brotli_x/sub.py", "y = 1")
    hop("run", "--setup", "export PYTHONPATH=lib", "--", "python3", "train.py")
    hop.write("train.py", "x = [*row for row in []]\n")
    assert "for the job's Python" in hop.json("run", "--", "python3", "train.py", code=1)["reason"]


@pytest.mark.parametrize(
    ("cuda", "gpu", "code", "stops"),
    [
        (None, {}, "cpu-torch", False),
        ("12.4", {"compute_cap": "12.0"}, "arch-mismatch", True),
        ("13.0", {}, "driver-mismatch", True),
        ("13.0", {"compute_cap": "12.1", "driver_version": "580.1"}, "triton-gb10", False),
        ("12.8", {"compute_cap": "12.0", "name": "NVIDIA RTX PRO 6000 Blackwell"}, "compile-may-hang", False),
        ("12.4", {"compute_cap": "8.9"}, None, False),
    ],
)
def test_whether_pytorch_fits_the_gpu(hop, cuda, gpu, code, stops):
    hop.gpus([card(0, **gpu)])
    fake_torch(hop, cuda, ["sm_80", "sm_90"])
    done = hop("run", "--", "python3", "train.py", code=int(stops))
    assert (f"[{code}]" in done.stderr, done.stdout) == (bool(code), "" if stops else "ran\n")
    assert [
        each["code"]
        for each in hop.json("check", code=None)["findings"]
        if each["code"] not in ("small-shm", "low-disk")
    ] == [code] * bool(code)


def test_torch_compile_without_a_c_compiler(hop):
    hop.gpus(1)
    fake_torch(hop, "12.4", ["sm_80"])
    run = ["run", "--setup", f"PATH={hop.folder}/bin:{BIN}", "--", "python3", "train.py"]
    assert "[no-compiler]" in hop(*run).stderr
    hop.write("../bin/gcc", "").chmod(0o755)
    assert "[no-compiler]" not in hop(*run).stderr


def test_quota(hop):
    hop.config.write_text(hop.config.read_text() if hop.config.exists() else "[targets.local]\n")
    hop.config.write_text(hop.config.read_text() + 'quota = "echo /home 51G* 50G"\n')
    assert "/home 51G* 50G" in hop("run", "--", "true").stderr


def test_a_failed_job_says_why_by_itself(hop):
    done = hop("run", "--", "python3", "-c", "print('a')\nraise OSError(28, 'No space left on device')", code=1)
    job = hop.status()["id"]
    assert "Why: A disk is full" in done.stderr
    found = hop.json("why", job)
    assert (found["cause"], found["evidence"][-1]["line"], f"gpuhop resume {job}" in found["fix"]) == (
        "disk-full",
        4,
        True,
    )
    assert json.loads(hop("why", "--json", "-", input=done.stdout).stdout)["evidence"] == found["evidence"]
    assert "neither a file nor a job" in hop.refused("why", "typo.log")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "sh", "-c", "kill -9 $$"], "host-oom"),
        (["-t", "0.5s", "--", "sleep", "99"], "time-limit"),
        (["--", "no-such-command"], "bad-command"),
        (["--", "sh", "-c", "echo bye; exit 3"], "unknown"),
        (["--setup", "echo error: externally-managed-environment; false", "--", "true"], "externally-managed"),
        (["--", "echo", "RuntimeError: CUDA out of memory"], "none"),
    ],
)
def test_the_verdict_and_the_signal_count_too(hop, arguments, cause):
    hop("run", *arguments, code=None)
    assert hop.json("why")["cause"] == cause


def test_a_sweep_groups_its_failures(hop):
    script = "import sys\nsys.tracebacklimit = 0\nn = {n}\nif n % 3 == 1: raise RuntimeError('CUDA out of memory')\nif n == 2: [][n]"
    done = hop("sweep", "--slots", 2, "-p", "n=0..7", "--", "python3", "-c", script, code=1)
    assert "3 tasks (1, 4, 7): The GPU ran out of memory" in done.stderr
    assert [(group["cause"], group["tasks"]) for group in hop.json("why")["groups"]] == [
        ("cuda-oom", [1, 4, 7]),
        ("python-exception", [2]),
    ]
    assert "IndexError" in hop.json("why", "--task", 2)["summary"]


def test_a_job_that_waits_and_one_that_has_gone_quiet(hop):
    hop.gpus(1)
    hop.write("train.py", "import time\ndef stuck_here():\n    print('up')\n    time.sleep(300)\nstuck_here()\n")
    job = hop.start("run", "--", "python3", "train.py")
    until(lambda: hop("logs").stdout)
    hop.start("run", "--", "true")
    assert f"held by gpuhop job {job}" in hop.json("why")["summary"]
    said = hop("why", job).stdout
    assert all(words in said for words in ("has printed nothing for", "GPUs are idle", "GPU 0: 0% busy"))
    assert "stuck_here (train.py:4)" in said or "ermission" in said  # py-spy needs the right to trace.
    assert hop.status(job)["state"] == "running"


def test_debug_points_the_libraries_logs_into_the_job_folder(hop):
    done = hop(
        "run", "--debug", "cudnn,nccl", "--", "sh", "-c", "echo $CUDNN_LOGDEST_DBG $NCCL_DEBUG $CUDA_LAUNCH_BLOCKING"
    )
    assert done.stdout == f"{hop.status()['folder']}/out/0/cudnn.%i.log INFO\n"


def test_a_job_records_its_environment_without_secrets(hop):
    hop.gpus(2)
    fake_torch(hop, "12.4")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm a"):
        subprocess.run(["git", *command.split()], cwd=hop.cwd, check=True)
    secrets = {
        "NCCL_MINE": "s3cr3t",
        "TORCH_HUB_TOKEN": "s3cr3t",
        "TORCH_URL": "https://me:s3cr3t@example.org?sig=s3cr3t",
    }
    secrets["TF_VAR_db"] = "s3cr3t"
    hop("run", "--name", "one", "-g", 2, "--secret", "NCCL_MINE", "--", "true", env=secrets)
    report = hop("env").stdout
    for words in ("PyTorch version: 2.6.0", "2 x NVIDIA A100", "driver version: 570.86.15", "[pip3] triton==3.5.1"):
        assert words in report
    assert subprocess.run(["grep", "-rq", "s3cr3t", hop.home]).returncode == 1
    hop.write("../saved.txt", "> " + report.replace(" ", "\xa0").replace("\n", "\x1b[0m\r\n> "))
    assert hop.json("env", "diff", "one", "../saved.txt") == {"differences": []}
    (hop.cwd / "lib/triton-3.5.1.dist-info").rename(hop.cwd / "lib/triton-3.6.0.dist-info")
    hop("run", "--name", "two", "-g", 2, "-e", "NCCL_DEBUG=WARN", "--", "true")
    keys = [row["key"] for row in hop.json("env", "diff", "one", "two")["differences"]]
    assert keys == ["Commit", "triton", "TORCH_URL", "NCCL_DEBUG"]
    assert "with edits" in hop("env", "--on", "local").stdout
    hop.write("theirs.txt", "PyTorch version: 2.7.0\nIs debug build: False\n\nCPU:\nModel name: Z80\n")
    assert [row["key"] for row in hop.json("env", "diff", "local", "theirs.txt")["differences"]] == ["PyTorch version"]
    assert "Z80" in hop("env", "diff", "--all", "local", "theirs.txt").stdout
    assert "holds no report" in hop.refused("env", "diff", "one", "train.py")


def test_why_does_not_repeat_a_secret(hop):
    script, env = "import os; raise ValueError(os.environ['KEY'])", {"KEY": "open sesame"}
    hop("run", "--secret", "KEY", "--", "python3", "-c", script, code=1, env=env)
    assert hop.json("why", env=env)["summary"] == "The program raised ValueError: ***"


def test_why_does_not_blame_setup_for_a_word_in_a_pattern(hop):
    hop("run", "--smoke", "1m", "--smoke-until", "setup done", "--", "true", code=1)
    assert "--setup" not in hop("why").stdout
