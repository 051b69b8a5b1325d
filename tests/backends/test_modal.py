"""Modal's real SDK, against a fake server."""

import contextlib
import os
import random
import subprocess
import sys

import pytest

from gpuhop.backends.modal import connections, exec
from harness import until

pytestmark = pytest.mark.cluster


def test_a_sandbox_for_each_shard_with_explicit_resources(hop, modal):
    options = ["-g", "h100:2", "--jobs", 2, "--cpus", 8, "--mem", "20G", "--max-cost", 20, "--secret", "TOKEN"]
    script = "echo ${#TOKEN} > {n}.txt; head -c 4000000 /dev/zero > big{n}"
    command = ["--keep", "*.txt", "--keep", "big0", "-p", "n=0..3", "--", "sh", "-c", script]
    job = hop.start("sweep", "-y", *options, *command, env={"TOKEN": "s3cr3t"})
    until(lambda: not modal.running())
    modal.forget_logs()
    status = hop.json("wait")
    assert (status["tasks"]["succeeded"], 0 < status["cost"] < 1) == (4, True)
    assert [hop.lines(f"gpuhop-out/{job}/{n}.txt") for n in range(4)] == [["6"]] * 4
    assert (hop.cwd / f"gpuhop-out/{job}/big0").stat().st_size == 4_000_000
    assert [sandbox.gpu for sandbox in modal.sandboxes] == ["H100:2"] * 2
    definition = modal.sandboxes[0].definition
    assert (definition.resources.milli_cpu, definition.resources.memory_mb) == (4000, 20480)
    assert 3600 < definition.timeout_secs < 4560  # $10 each, at over $7.90 an hour.
    assert not any(b"s3cr3t" in path.read_bytes() for path in modal.volume_path("gpuhop").rglob("*") if path.is_file())
    hop("rm", "-y", job)
    assert list(modal.volume_path("gpuhop").glob("jobs/*")) == []


def test_following_a_job_prints_no_warning_of_the_sdk(hop, modal):
    assert "Deprecat" not in hop("run", "-y", "--", "sleep", 1).stderr


@pytest.mark.parametrize("requeue", [False, True])
def test_preemption(hop, modal, requeue):
    script = "trap 'echo saved > ckpt; exit 0' TERM; cat ckpt && exit; touch /gpuhop/up; sleep 300 & wait"
    hop.start("run", "-y", *["--requeue"] * requeue, "--", "sh", "-c", script)
    until((modal.volume_path("gpuhop") / "up").exists)
    modal.preempt(modal.sandboxes[0])
    assert hop.status()["state"] == ("queued" if requeue else "preempted")
    if requeue:
        hop("wait")
        assert hop("logs").stdout == "saved\n"
    assert len(modal.sandboxes) == 1 + requeue


@pytest.mark.parametrize(("reason", "state"), [("memory_limit", "oom"), ("platform_error", "failed")])
def test_modals_verdict(hop, modal, reason, state):
    hop.start("run", "-y", "--", "sh", "-c", "touch /gpuhop/up; sleep 300")
    until((modal.volume_path("gpuhop") / "up").exists)
    modal.end(modal.sandboxes[0], reason)
    assert hop.json("wait", code=1)["state"] == state


def test_stages_and_the_cost_limit(hop, modal):
    hop.target("there", kind="modal", gpu_prices=["H100=360"])
    options = ["-y", "-g", "h100:1", "--max-cost", 2.5, "--prepare", "echo tokens > data/f", "--data", "data"]
    done = hop(
        "run", *options, "--", "sh", "-c", "trap 'echo saved; exit 0' TERM; cat data/f; sleep 300 & wait", code=1
    )
    assert (done.stdout, "reached its cost limit of $2.50" in done.stderr) == ("tokens\nsaved\n", True)
    assert [bool(sandbox.gpu) for sandbox in modal.sandboxes] == [False, True]


def test_an_unclear_answer_makes_one_sandbox(hop, modal):
    modal.fail_next("SandboxCreate", after=True, retries_too=False)
    assert hop("run", "-y", "--", "sh", "-c", "sleep 2; echo once").stdout == "once\n"
    assert len(modal.sandboxes) == 1


def test_refusals_and_target_check(hop, modal):
    assert "$10.00 in all" in hop.refused("run", "--", "true")
    assert "It has: T4" in hop.refused("run", "-y", "-g", "h1000:1", "--", "true")
    assert "at most 24h" in hop.refused("run", "-y", "-t", "2d", "--", "true")
    assert "Modal says" in hop.refused("run", "-y", "--image", "lab/missing", "--", "true")
    assert "modal setup" in hop("target", "check", "there", code=1, env={"MODAL_TOKEN_SECRET": "as-wrong"}).stdout
    assert "FAILED" not in hop("target", "add", "m", "--kind", "modal").stdout
    assert modal.sandboxes == []


def test_why_looks_into_a_running_sandbox(hop, modal):
    job = hop.start("run", "-y", "-g", "l4:1", "--", "sh", "-c", "echo up; sleep 300")
    until(lambda: hop("logs").stdout)
    said = hop("why").stdout
    assert all(words in said for words in ("has printed nothing for", "GPU 0: 0% busy"))
    assert modal.execs
    until(lambda: not sessions(modal))
    hop("cancel", job)


def sessions(modal):
    return [each for each in modal.execs.values() if each.process.poll() is None]


def client(hop, script):
    """Start a program that has a connection to a storage pod, as `connection`."""
    opening = """
import atexit, os
from gpuhop.backends.modal.backend import ModalBackend
from gpuhop.backends.pods.mirror import PodRecord
from gpuhop.model.target import Target
connection = ModalBackend(Target("there", "modal", {}))._start_storage_pod(PodRecord("none", 0, 0, 0.0))
"""
    return subprocess.Popen([sys.executable, "-c", opening + script], env=hop.env, cwd=hop.cwd)


def test_a_storage_pod_needs_no_job_and_is_ended_even_at_exit(hop, modal):
    data = random.Random(0).randbytes(3 << 20)
    hop.write("f", data)
    script = "atexit.register(connection.close); connection.send('/gpuhop/f', open('f', 'rb').read())"
    with client(hop, script) as process:
        assert process.wait() == 0
    assert (modal.volume_path("gpuhop") / "f").read_bytes() == data
    assert [(sandbox.gpu, sandbox.is_running) for sandbox in modal.sandboxes] == [(None, False)]


def test_a_session_carries_bytes_both_ways_and_ends_with_either_side(hop, modal, monkeypatch):
    with client(hop, "") as process:  # It leaves its helper behind.
        assert process.wait() == 0
    for name, value in modal.env.items():
        monkeypatch.setenv(name, value)

    def session(script):
        opened = stack.enter_context(connections.connector(modal.sandboxes[0].id).session(subprocess.PIPE))
        opened.stdin.write(b"{ echo up; %s; exit; }\n" % script)
        opened.stdin.flush()
        assert opened.stdout.readline() == b"up\n"
        return opened

    with contextlib.ExitStack() as stack:
        echo, data = session(b"cat; echo bye >&2"), random.Random(0).randbytes(20 << 20)
        for byte in (b"\xff", b"\0", b"\r"):
            os.write(echo.stdin.fileno(), byte)
            assert echo.stdout.read(1) == byte
        assert echo.communicate(data) == (data, b"bye\n")
        session(b"cat").kill()
        session(b"while echo y; do sleep 0.1; done").stdout.close()
        until(lambda: not sessions(modal), 30)
        cut = session(b"cat")
        modal.end(modal.sandboxes[0], "preempted")
        assert cut.stdout.read() == b""


def test_a_storage_pod_without_a_heartbeat_ends_itself(hop, modal):
    with client(hop, "connection.phase(); os._exit(0)") as process:
        process.wait()
    until(lambda: not sessions(modal))
    os.utime(modal.sandboxes[0].machine.root / exec.HEARTBEAT_FILE.lstrip("/"), (0, 0))
    until(lambda: not modal.running())
    assert modal.sandboxes[0].reason == "exited"


def test_the_volume_is_spared_and_the_image_has_a_compiler(hop, modal):
    show = ["-y", "--", "sh", "-c", "echo $UV_CACHE_DIR $TRITON_CACHE_DIR $HF_HOME; command -v gcc"]
    uv, triton, models, _ = hop("run", *show).stdout.split()
    assert (uv[:5], triton[:5], models) == ("/tmp/", "/tmp/", "/gpuhop/cache/huggingface")
    filled = modal.volume_path("gpuhop") / "cache/uv"
    filled.mkdir(parents=True)
    (filled / "wheel").touch()
    assert hop("run", *show).stdout.split()[0] == "/gpuhop/cache/uv"
    hop("run", "-y", "--", "sh", "-c", "echo 'OSError: [Errno 28] No space left on device'; exit 1", code=1)
    assert "500,000 files" in hop.json("why")["fix"]


def test_what_the_plan_says_of_volumes_and_new_gpus(hop, modal):
    def plan(*options):
        done = hop("sweep", "--dry-run", "-p", "n=0..9", *options, "--", "true", "{n}")
        return done.stdout + done.stderr

    assert ["advises at most 5" in plan("--jobs", jobs) for jobs in (5, 6)] == [False, True]
    assert "--python-env builds one" in plan("--setup", "uv sync")
    assert "cuda13" in plan("-g", "b300:1")
    assert ["built in" in plan("-g", gpu) for gpu in ("b300:1", "h100:1")] == [True, False]
    assert "may bring a B300" in plan("-g", "B200+:1")
    hop.target("there", kind="modal", volume_version=2)
    assert "advises at most 5" not in plan("--jobs", 6)
    assert "not v2 as requested" in hop("target", "check", "there", code=1).stdout
