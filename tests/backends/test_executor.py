"""`Executor` and the Hydra launcher, on every kind of target and through lost connections."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hydra_project
from harness import until
from servers.layout import PREFIX

pytestmark = pytest.mark.cluster

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["local", "slurm", "kubernetes"])
def target(request, hop):
    """Return a target's name, and a function that cuts a program's connections to it."""
    if request.param == "slurm":
        site = request.getfixturevalue("site")
        site.add("there", "login")
        return "there", lambda program: site.drop_connections()
    if request.param == "kubernetes":
        request.getfixturevalue("pods").target()
        return "there", kill_kubectl
    return "local", lambda program: None


def kill_kubectl(program):
    children = [
        pid for path in Path(f"/proc/{program.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]
    killed = 0
    for pid in children:
        with contextlib.suppress(OSError):
            if b"exec" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(int(pid), signal.SIGKILL)
                killed += 1
    assert killed


def test_the_ask_and_tell_example_survives_a_cut_connection(hop, target):
    name, cut = target
    hop.write("example.py", (EXAMPLES / "executor.py").read_text())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    program = subprocess.Popen([sys.executable, "-u", "example.py", name], cwd=hop.cwd, env=hop.env, **pipes)
    assert program.stdout.readline().startswith("trial"), program.stderr.read()
    cut(program)
    printed, said = program.stdout.read(), program.stderr.read()
    assert (program.wait(), printed.count("trial"), "best" in printed) == (0, 23, True), said
    assert (hop.status()["state"], [task["attempts"] for task in hop.tasks()]) == ("succeeded", [1] * 24)
    assert len(hop.python("print(*gpuhop.jobs()[0].results())").stdout.split()) == 24


def test_a_hydra_program_survives_a_cut_connection_and_its_folders_come_back(hop, target):
    name, cut = target
    hydra_project.add_to(hop)
    for package in ("hydra", "omegaconf", "antlr4", "yaml", "packaging"):  # The target has these, and no plugin.
        unwanted = shutil.ignore_patterns("__pycache__", "*.so", "test_utils")
        shutil.copytree(Path(sysconfig.get_path("purelib"), package), hop.cwd / "vendor" / package, ignore=unwanted)
    launcher = [f"hydra.launcher.target={name}", "hydra.launcher.slots=2", "hydra.launcher.env={PYTHONPATH:vendor}"]
    program = hydra_project.start(
        hop, *launcher, "hydra.sweeper.max_batch_size=2", "seconds=0.5", "x=1,2", "model=small,large"
    )
    until(lambda: program.poll() is not None or hydra_project.seen(hop), 120)
    assert program.poll() is None, program.stderr.read()
    cut(program)
    _, said = program.communicate()
    assert program.returncode == 0, said
    (job,) = hop.json("ls")
    assert hydra_project.seen(hop) == {
        str(number): {"x": x, "depth": depth, "job": job["id"], "data": "rows", "composed": 50}
        for number, (x, depth) in enumerate([(1, 2), (1, 50), (2, 2), (2, 50)])
    }
    (folder,) = hop.cwd.glob("multirun/*/*/3")
    assert ("x is 2" in (folder / "app.log").read_text(), (folder / ".hydra/config.yaml").exists()) == (True, True)
    assert (job["state"], (hop.cwd / "gpuhop-out").exists()) == ("succeeded", False)


CLIENT = """
    import os, sys, time
    def call(n, gate=None):
        while gate and not os.path.exists(gate):
            time.sleep(0.05)
        return n
    def wait_for(name):
        print(name, flush=True)
        while not os.path.exists(name):
            time.sleep(0.05)
"""


def test_calls_are_taken_and_withdrawn_in_the_queue_and_go_on_after_a_requeue_on_two_nodes(site):
    hop = site.add("there", "login")
    gate = site.shared / "go"
    client = hop.start_python(f"""{CLIENT}
    with gpuhop.Executor(nodes=2, gpus=1, requeue=True, time="1h", sbatch="--hold") as pool:
        first, withdrawn, *gated = [pool.submit(call, n, "{gate}" if n > 1 else None) for n in range(5)]
        assert withdrawn.cancel()
        wait_for("released")
        first.result()
        while sum(future.running() for future in gated) < 2:
            time.sleep(0.05)
        wait_for("requeued")
        assert [future.result() for future in [*gated, pool.submit(call, 5)]] == [2, 3, 4, 5]
    """)
    assert client.stdout.readline() == "released\n", client.stderr.read()
    job = hop.status()
    assert (job["state"], job["tasks"]["total"]) == ("queued", 5)
    site.cluster.slurm("scontrol", "release", job["native_id"])
    hop.write("released", "")
    assert client.stdout.readline() == "requeued\n", client.stderr.read()
    site.reach_time_limit(job["native_id"])
    until(lambda: "requeue" in Path(job["folder"], "starts/0.1/journal.jsonl").read_text())
    gate.touch()
    hop.write("requeued", "")
    assert client.wait() == 0, client.stderr.read()
    assert (hop.status()["state"], [task["attempts"] for task in hop.tasks()]) == ("succeeded", [1, 0, 2, 2, 1, 1])


def test_over_ssh_a_killed_client_loses_no_call_and_holds_no_gpu_with_python_3_6(site):
    hop = site.add("there", "oldbox")
    hop.write("work.py", "import sys\ndef call(data, n):\n    return sys.version_info[1], data[:n]")
    client = hop.start_python("""
        import os, signal, work
        from gpuhop.features.map import calls
        calls.SILENCE_SECONDS = 3
        pool = gpuhop.Executor(name="pool")
        assert pool.submit(work.call, bytes(3 << 20), 2 << 20).result() == (6, bytes(2 << 20))
        for n in range(20):
            pool.submit(work.call, bytes(1000), n)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert client.wait() == -signal.SIGKILL, client.stderr.read()
    assert (
        hop.python("print([len(data) for _, data in gpuhop.get('pool').results()][1:])").stdout
        == f"{list(range(20))}\n"
    )
    assert hop.status()["state"] == "succeeded"


@pytest.mark.parametrize("service", ["runpod", "modal", "runai"])
def test_an_executor_on_the_services(request, hop, service):
    if service == "runai":
        request.getfixturevalue("pods").runai(2)
    elif service == "runpod":
        request.getfixturevalue(service).target()
    else:
        request.getfixturevalue(service)
    hop.python(
        """
        import operator
        with gpuhop.Executor(gpus="h100-sxm:1" if SERVICE == "runpod" else 0, yes=True) as pool:
            assert list(pool.map(operator.neg, range(3))) == [0, -1, -2]
            assert pool.submit(bytes, 1 << 20).result() == bytes(1 << 20)
        assert (pool.job.status().state, len(list(pool.job.results()))) == ("succeeded", 4)
    """.replace("SERVICE", repr(service))
    )


def test_cpythons_own_tests_of_executors(hop):
    suites = {
        "ExecutorTest": 8,
        "WaitTests": 8,
        "AsCompletedTests": 5,
        "ExecutorShutdownTest": 2,
        "InitializerMixin": 1,
    }
    options = {"cwd": hop.cwd, "env": hop.env | {"PYTHONPATH": str(PREFIX / "cpython-tests")}, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = hydra_project.PROGRAMS / "cpython_executor_tests.py"
    programs = {name: subprocess.Popen([sys.executable, script, name], **options, **pipes) for name in suites}
    for name, program in programs.items():
        printed, said = program.communicate()
        assert (program.returncode, printed) == (0, f"{suites[name]}\n"), said
