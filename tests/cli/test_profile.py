"""`--profile` and `timeit`. GPU_PYTHON names a Python with a CUDA build of PyTorch."""

import gzip
import json
import os
import sys

import pytest

pytestmark = pytest.mark.slow

MODEL = """
import os, sys, time, torch
torch.set_num_threads(1)
model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
def optimiser():
    return torch.optim.SGD(model.parameters(), lr=0.01)
def train(steps, opt=None, net=model):
    opt = opt or optimiser()
    for _ in range(steps):
        opt.zero_grad()
        net(x).sum().backward()
        opt.step()
def is_recording():
    return torch.autograd._profiler_enabled()
"""


def profile(hop, script, *options, command=("python",), **more):
    hop.write("train.py", MODEL + script)
    return hop("run", "--no-check", "--profile", *options, "--", *command, "train.py", **more)


def traces(hop, task=0, job="*"):
    """The names of each rank's events."""
    found = {}
    for path in hop.cwd.glob(f"gpuhop-out/{job}/out/{task}/traces/*"):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        kept = [e for e in events if e["ph"] == "X" and e.get("cat") != "gpu_user_annotation"]
        found[int(path.name.removeprefix("rank").removesuffix(".pt.trace.json.gz"))] = [e["name"] for e in kept]
    return found


def steps(names):
    return sorted(int(name.partition("#")[2]) for name in names if name.startswith("ProfilerStep#"))


def operators(summary):
    rows = summary.partition(" OPERATOR\n")[2].partition("\n\n")[0]
    return [row.split(maxsplit=4)[4] for row in rows.splitlines()]


def need(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def test_a_window_needs_profile(hop):
    assert "needs --profile" in hop.refused("run", "--profile-window", "3..4", "--", "true")


@pytest.mark.runner
def test_a_python_without_torch_is_left_as_it_was(hop):
    hop.write("lib/sitecustomize.py", "owner = 'user'")
    look = "import sys; print(sys.modules['sitecustomize'].owner, sys.path, sorted(sys.modules))"
    command = ["-e", f"PYTHONPATH={hop.cwd}/lib", "--", "python", "-c", look]
    plain, profiled = hop("run", *command), hop("run", "--profile", *command)
    assert plain.stdout.startswith("user ")
    assert profiled.stdout.replace(" 'zlib',", "") == plain.stdout.replace(" 'zlib',", "")
    assert "left no trace" in profiled.stderr and "left no trace" not in plain.stderr


@pytest.mark.runner
def test_an_unknown_torch_fails_no_task_and_warm_ones_run_cold(hop):
    hop.write("torch.py", "answer = 42")
    command = ["python", "-c", "import torch; print(torch.answer, {n})"]
    done = hop("sweep", "--profile", "--warm", "--no-check", "--slots", 2, "-p", "n=0,1", "--", *command)
    assert done.stderr.count("tasks run cold") == 1
    for number, (complaint, answer) in enumerate(hop.outputs()):
        assert "the job goes on" in complaint and answer == f"42 {number}"


def test_a_script_that_replaces_the_path_is_pointed_out_at_once(hop):
    hop.write("bad.sh", "export PYTHONPATH=src")
    hop.write("good.sh", '# PYTHONPATH=src\nexport PYTHONPATH="src:${PYTHONPATH}"')
    assert "bad.sh replaces PYTHONPATH" in hop("run", "--profile", "--", "bash", "bad.sh").stderr
    assert "replaces PYTHONPATH" not in hop("run", "--profile", "--", "bash", "good.sh").stderr


# Importing PyTorch is what costs, so each case is a fork with a rank of its own.
CASES = """
import atexit, threading
def too_short():
    train(6)
def plain():
    train(30)
    assert not is_recording()
def gan():
    critic, maker = optimiser(), torch.optim.Adam(model.parameters())
    for _ in range(20):
        train(1, critic), train(1, maker)
def overflowing():
    scaler, opt = torch.amp.GradScaler("cpu"), optimiser()
    for step in range(20):
        opt.zero_grad()
        scaler.scale(model(x).sum() * (float("inf") if step % 2 else 1)).backward()
        scaler.step(opt), scaler.update()
def ends_inside():
    train(12)
def own_profiler():
    opt = optimiser()
    train(13, opt)
    with torch.profiler.profile() as own:
        train(9, opt)
    assert sum(event.name == "aten::addmm" for event in own.events()) == 9
def new_optimiser():
    train(3, first := optimiser()), train(30)
def loader_workers():
    opt = optimiser()
    for epoch in range(2):
        for batch in torch.utils.data.DataLoader(range(11), num_workers=1):
            train(1, opt)
def on_a_thread():
    thread = threading.Thread(target=train, args=[20])
    thread.start(), thread.join()
def fault():
    os.makedirs(os.environ["GPUHOP_OUT"] + "/traces/rank9.pt.trace.json.gz")
    train(20)
    os.rmdir(os.environ["GPUHOP_OUT"] + "/traces/rank9.pt.trace.json.gz")
optimiser()
cases = too_short, plain, gan, overflowing, ends_inside, own_profiler, new_optimiser, loader_workers, on_a_thread, fault
for rank, case in enumerate(cases):
    if not os.fork():
        os.environ["RANK"] = str(rank)
        case()
        atexit._run_exitfuncs()
        os._exit(0)  # Taking PyTorch apart costs a second.
    assert os.wait()[1] == 0, case
"""


@pytest.mark.acceptance
def test_steps_are_found_in_scripts_of_many_shapes(hop):
    done = profile(hop, CASES, "--profile-window", "11..15")
    found, whole = traces(hop), [11, 12, 13, 14, 15]
    assert {rank: steps(names) for rank, names in found.items()} == {
        **dict.fromkeys((1, 2, 3, 6, 7, 8), whole),
        4: [11, 12],
        5: [11, 12, 13],
    }
    assert [found[rank].count("aten::addmm") for rank in (1, 2, 3, 7, 8)] == [5, 10, 5, 5, 5]
    assert "ended after 6 steps, and the window began at step 11. Try --profile-window 4..6" in done.stdout
    assert "failed, and the job goes on: IsADirectoryError" in done.stdout
    assert "the traces are in gpuhop-out/" in done.stderr
    # The summary has the three slowest operators, and which those are depends on the machine's load.
    (folder,) = hop.cwd.glob("gpuhop-out/*/out/0/traces")
    listed, everything = operators(done.stdout), operators(hop("trace", folder, "--top", 1000).stdout)
    assert listed == everything[:3]
    assert {"Optimizer.step#SGD.step", "Optimizer.step#Adam.step"} <= set(everything)


@pytest.mark.acceptance
def test_a_script_with_no_optimiser_gets_a_window_of_time(hop):
    script = """
def infer():
    time.sleep(0.002)
    return model(x)
while not os.path.exists(os.environ["GPUHOP_OUT"] + "/traces"):
    infer()
assert not is_recording()
"""
    done = profile(hop, script, "--profile-window", "0.2s..0.5s", "--profile-stacks", "--json", "-t", "100s")
    (names,) = traces(hop).values()
    assert "aten::addmm" in names and any(name.endswith(": infer") for name in names)
    assert json.loads(done.stdout)["state"] == "succeeded" and "aten::" in done.stderr


@pytest.mark.frameworks
def test_the_clock_is_the_default_and_steps_replace_it(hop):
    script = """
if sys.argv[1:] == ["train"]:
    train(20)
else:
    began = time.time()
    while time.time() < began + 14:
        model(x), time.sleep(0.002)
"""
    hop.write("all.sh", "set -e; python $1; python $1 train; python $1")
    done = profile(hop, script, command=["bash", "all.sh"])
    said = [line.split()[2:4] for line in done.stdout.splitlines() if line.startswith("gpuhop: --profile")]
    assert said == [["recorded", "2s,"], ["recorded", "steps"], ["keeps", "rank0.pt.trace.json.gz,"]]
    assert steps(traces(hop)[0]) == [5, 6, 7, 8, 9]


@pytest.mark.frameworks
def test_the_clock_finds_work_on_another_thread(hop):
    script = """
import threading
def serve():
    while not os.path.exists(os.environ["GPUHOP_OUT"] + "/traces"):
        model(x), time.sleep(0.002)
thread = threading.Thread(target=serve)
thread.start(), thread.join()
"""
    profile(hop, script, "--profile-window", "0.2s..0.5s", "-t", "100s")
    assert "aten::addmm" in traces(hop)[0]


@pytest.mark.frameworks
def test_a_recompilation_moves_the_window(hop):
    script = """
net, opt = torch.compile(model, backend="aot_eager", dynamic=False), optimiser()
train(12, opt, net)
x = torch.randn(5, 8)
train(20, opt, net)
"""
    assert "steps 16 to 20" in profile(hop, script, "--profile-window", "11..15").stdout
    (names,) = traces(hop).values()
    assert steps(names) == [16, 17, 18, 19, 20]
    assert not [name for name in names if "dynamo_timed" in name or "compile_inner" in name]


@pytest.mark.frameworks
def test_a_compiled_optimiser_is_counted(hop):
    script = """
opt = torch.optim.AdamW(model.parameters())
@torch.compile(backend="eager")
def step():
    opt.zero_grad()
    model(x).sum().backward()
    opt.step()
for _ in range(30):
    step()
"""
    assert "keeps compiling" not in profile(hop, script).stdout
    assert len(steps(traces(hop)[0])) == 5


@pytest.mark.frameworks
def test_the_clock_does_not_disturb_a_whole_graph(hop):
    script = """
@torch.compile(backend="eager", fullgraph=True)
def infer(big):
    return (big @ big).relu() @ big
big = torch.randn(400, 400)
while not os.path.exists(os.environ["GPUHOP_OUT"] + "/traces"):
    infer(big)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
    profile(hop, script, "-t", "100s")
    assert "aten::mm" in traces(hop)[0]


@pytest.mark.frameworks
def test_under_torchrun_only_the_ranks_record(hop):
    script = """
if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    net, opt = torch.nn.parallel.DistributedDataParallel(model), optimiser()
    for _ in torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="spawn"):
        train(1, opt, net)
    torch.distributed.destroy_process_group()
"""
    done = profile(hop, script, "--profile-window", "3..5", command=["torchrun", "--nproc-per-node=2"])
    assert {rank: steps(names) for rank, names in traces(hop).items()} == {0: [3, 4, 5], 1: [3, 4, 5]}
    assert done.stdout.count("gpuhop: --profile") == 2


@pytest.mark.frameworks
def test_a_thread_that_ends_in_the_window_fails_nothing(hop):
    done = profile(hop, "import threading; threading.Thread(target=train, args=[6]).start()")
    assert "recorded steps 5 to 6" in done.stdout


@pytest.mark.frameworks
def test_a_daemon_thread_that_is_cut_off_in_the_window_fails_nothing(hop):
    script = """
import threading
trained = threading.Event()
threading.Thread(target=lambda: (train(6), trained.set(), time.sleep(99)), daemon=True).start()
trained.wait()
"""
    assert "recorded nothing" in profile(hop, script).stdout


@pytest.mark.frameworks
def test_each_task_of_a_sweep_has_its_trace_and_none_is_inherited(hop):
    hop.write("train.py", MODEL + "train(int(sys.argv[1]))")
    sweep = ["sweep", "--profile", "--snapshot", "--no-check", "--slots", 2]
    done = hop(*sweep, "-p", "n=2,20", "--", "python", "train.py", "{n}")
    assert "1 of 2 tasks left a trace. Task 1's" in done.stderr
    assert (traces(hop, 0), steps(traces(hop, 1)[0])) == ({}, [5, 6, 7, 8, 9])
    assert "left no trace" in hop(*sweep, "--from", "train", "-p", "n=1,2", "--", "echo", "{n}").stderr


@pytest.mark.gpu
def test_kernels_are_recorded(hop):
    (hop.folder / "bin/nvidia-smi").unlink()
    profile(hop, "model.cuda(); x = x.cuda(); train(20)", "--share", command=[need("GPU_PYTHON")])
    (path,) = hop.cwd.glob("gpuhop-out/*/out/0/traces/*")
    assert any(event.get("cat") == "kernel" for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"])


# A clock that only the statements move, so that the figures are exact however busy the machine is.
CLOCK = """
import time
now, order = 0.0, []
time.perf_counter = lambda: now
def spend(name, first, later):
    global now
    now += later if name in order else first
    order.append(name)
    print(name, end="")
"""


@pytest.mark.runner
def test_timeit_sets_the_first_call_apart_and_takes_turns(hop):
    done = hop("timeit", "--json", "-r", 3, "-s", CLOCK, "spend('a', 2, 0.04)", "y = {1: spend('b', 5, 0.01)}")
    a, b = json.loads(done.stdout)["statements"]
    assert (a["first"], b["first"], a["median"], b["median"], b["ratio"]) == pytest.approx((2, 5, 0.04, 0.01, 0.25))
    assert (a["calls"], b["calls"], len(a["samples"])) == (1, 4, 3)
    assert "abbbb" + "bbbba" + "abbbb\n" in done.stderr + "\n"
    assert hop.job_folders() == [] and hop.json("ls") == [] and list(hop.cwd.iterdir()) == []


def test_timeit_prints_a_table_whatever_the_config_says_of_jobs(hop):
    hop.write("gpuhop.toml", "[defaults]\nprofile = true\nprofile-window = '2..3'\nsmoke = '1m'\nsmoke-env = ['A=1']")
    statements = ["spend('a', 2, 0.04)", "spend('b', 5, 0.01)", "spend('c', 1, 0.08)"]
    _, a, b, c, where = hop("timeit", "-s", CLOCK, *statements).stdout.splitlines()
    assert a.split()[:5] == ["40.0", "ms", "0.0%", "2.00", "s"]
    assert "4.00x faster" in b and "2.00x slower" in c and where.startswith("On the CPU")


def test_timeit_refuses_what_is_not_python(hop):
    assert "statement 2 is not Python" in hop.refused("timeit", "1", "x +")
    assert "statement 1 is not Python" in hop.refused("timeit", "break")
    assert "No such option" in hop.refused("timeit", "--detach", "1")


def test_a_failed_timeit_shows_the_error_and_keeps_its_job(hop):
    process = hop.popen("timeit", "-s", "x = 0", "1 / x")
    out, errors = process.communicate()
    assert (process.returncode, out) == (1, b"")
    assert b"1 / x" in errors and b"ZeroDivisionError" in errors and b"timing.py" not in errors
    assert hop.status()["state"] == "failed"


@pytest.mark.frameworks
def test_timeit_waits_for_jax(hop):
    setup = "import jax; x = jax.numpy.ones((700, 700)); f = jax.jit(lambda x: x @ x); box = {}"
    statements = ["f(x).block_until_ready()", "f(x)", "y = f(x)", "box['y'] = [f(x)]", "if True:\n  f(x)"]
    found = hop.json("timeit", "--python", sys.executable, "-n", 1, "-s", setup, *statements)["statements"]
    assert all(row["ratio"] > 0.3 for row in found), found  # Dispatch alone takes about a hundredth.


@pytest.mark.frameworks
def test_timeit_runs_torch(hop):
    setup = "import torch\n@torch.jit.script\ndef f(x):\n    return x @ x\nx = torch.ones(8, 8)"
    assert hop.json("timeit", "--python", sys.executable, "-r", 2, "-s", setup, "f(x)")["devices"] == []


@pytest.mark.gpu
def test_timeit_waits_for_every_gpu_in_use(hop):
    (hop.folder / "bin/nvidia-smi").unlink()
    setup = "import torch; x = torch.ones(8192, 8192, device=torch.cuda.device_count() - 1)"
    statements = ["x @ x; torch.cuda.synchronize(x.device)", "x @ x"]
    found = hop.json("timeit", "--share", "--python", need("GPU_PYTHON"), "-n", 1, "-s", setup, *statements)
    assert found["devices"] and found["statements"][1]["ratio"] > 0.5
