"""What `--per-gpu auto` reads: steps, signs of a lack of memory, NVML and control groups."""

import json
import os
import subprocess
import sys

import pytest

import pretend_gpu
from gpuhop.remote.gpus.nvidia import GpuUse
from gpuhop.remote.jobdir.packing import Limit
from gpuhop.remote.metrics.lines import LineReader
from gpuhop.remote.metrics.steps import StepCount
from gpuhop.remote.runner.agent import out_of_memory
from gpuhop.remote.runner.agent.usage_helper import Occupant, _Gpus
from gpuhop.remote.runner.messages import TaskEnded
from gpuhop.remote.system import cgroups
from harness import until, uuid


@pytest.mark.parametrize(
    ("lines", "done"),
    [
        (["epochs: 10", "lr=0.1", "Loading the data"], None),
        (["step 100 loss 2.1", "step 200 loss 1.9", "step 300 loss 1.8"], 300),
        ([f"Epoch {epoch} step {step} loss=1.0" for epoch in (1, 2) for step in (10, 20, 30)], 60),
        (["{'loss': 2.0, 'epoch': 0.25}", "{'loss': 1.0, 'epoch': 0.5}"], 0.5),
        (["loss=0.9", "loss=0.8", "loss=0.7"], 3),
        (["step: 5000", "loss=0.9", "loss=0.8", "loss=0.7"], 3),
        (["  0%|   | 0/50 [00:00<?, ?it/s]"], None),
        ([f" 10%|#  | {n}/50 [00:01<00:09,  4.50it/s, loss={1 / n}]" for n in (5, 9, 20)], 20),
        ([*(f"Tokenizing: 1%|# | {n}/900 [00:01<00:09, 90.0it/s]" for n in range(900)), *(f"step={n} loss=1" for n in range(16))], 15),
        ([" 10%|#  | 5/50 [01:01<09:09, 12.20s/it]"], 5),
        ([" 10%|#  | 120M/1.2G [00:01<00:09, 120MB/s]", "Map: 45%|## | 450/1000 [00:01<00:01, 450.00 examples/s]"], None),
        ([" 3/469 [>....] - ETA: 9s - loss: 2.3", "12/469 [=>...] - ETA: 9s - loss: 2.1"], 12),
        ([f"\x1b[1m {n}/469\x1b[0m \x1b[32m\u2501\u2501\x1b[0m 9s 20ms/step - loss: 2.1" for n in (3, 12)], 12),
    ],
)  # fmt: skip
def test_steps_are_counted(lines, done):
    count, reader = StepCount(), LineReader()
    for line in lines:
        count.add_line(line)
        count.add_metrics("log", reader.read(line))
    assert (count.steps and count.steps.done) == done


TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    train()\n'


@pytest.mark.parametrize(
    ("output", "code", "limit"),
    [
        (TRACEBACK + "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution", 1, Limit.GPU_MEMORY),
        (TRACEBACK + "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", 1, Limit.GPU_MEMORY),
        (TRACEBACK + "OSError: [Errno 12] Cannot allocate memory\ndone", 0, Limit.HOST_MEMORY),
        (TRACEBACK + "KeyError: 'memory'", 1, None),
        ("job.sh: line 4: 4711 Killed                  python server.py\ndone", 0, None),
    ],
)  # fmt: skip
def test_a_lack_of_memory_is_told_from_the_output(tmp_path, output, code, limit):
    (tmp_path / "errors").write_text(output + "\n")
    ended = TaskEnded(0, "failed" if code else "succeeded", code, 1.0)
    assert out_of_memory.find(ended, [f"{tmp_path}/no-log", f"{tmp_path}/errors"], kills_before=10**9) is limit


def test_one_process_id_that_matches_by_chance_is_not_trusted_for_long():
    gpus, members = _Gpus(), [(Occupant(0, 0, 0, 323), {323})]
    by_process = [{323: 900}, {70001: 900}, {70001: 900}]
    readings = [gpus.of_device(0, [GpuUse(50, 900, 80000, each)], members) for each in by_process]
    assert [reading.memory.by_slot for reading in readings] == [[(0, 0, 900)], None, None]


def test_a_python_without_ctypes_goes_without_nvml():
    code = "import sys; sys.modules['ctypes'] = None; from gpuhop.remote.runner.agent.usage_helper import _Gpus; print(_Gpus().read([]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{}\n"


READ_BOTH_WAYS = """
import json, sys, pynvml
from gpuhop.remote.gpus.nvml import Nvml
ours = Nvml().read(sys.argv[1])
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByUUID(sys.argv[1])
memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
processes = {each.pid: each.usedGpuMemory >> 20 for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
theirs = [pynvml.nvmlDeviceGetUtilizationRates(card).gpu, memory.used + memory.reserved >> 20, memory.total >> 20, processes]
print(json.dumps([ours, theirs, Nvml().read("MIG-unknown")]))
"""


def test_nvml_is_read_as_nvidias_own_binding_reads_it(tmp_path):
    env = {**os.environ, "PRETEND_GPUS": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3"}
    env["LD_LIBRARY_PATH"] = str(pretend_gpu.build_nvml(tmp_path))
    argv = [*pretend_gpu.TASK, "seconds=300", "steps=30000", "busy=20"]
    tasks = [subprocess.Popen([*argv, f"megabytes={size}"], env=env, stdout=subprocess.PIPE) for size in (7000, 300)]
    try:
        for task in tasks:
            until(task.stdout.readline)
        ours, theirs, unknown = json.loads(
            subprocess.check_output([sys.executable, "-c", READ_BOTH_WAYS, uuid(3)], env=env)
        )
    finally:
        for task in tasks:
            task.kill()
            task.communicate()
    assert ours == theirs == [40, 7800, 80500, {str(tasks[0].pid): 7000, str(tasks[1].pid): 300}]
    assert unknown is None


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (
            "0::/job/step\n",
            {"job/step/memory.max": "max", "job/memory.max": "1000", "job/memory.stat": "anon 300\nfile 600\nshmem 50\n",
             "job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"},
        ),
        (
            "4:memory:/not/seen/in/a/container\n3:cpu,cpuacct:/not/seen\n",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300\ntotal_cache 600\ntotal_shmem 50\n",
             "cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
    ids=["version 2", "version 1"],
)  # fmt: skip
def test_limits_are_found_in_the_enclosing_groups(tmp_path, monkeypatch, memberships, files):
    for name, text in {**files, "own": memberships}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", str(tmp_path / "own"))
    assert (list(cgroups.memory_limits()), list(cgroups.cpu_limits())) == ([(1000, 350)], [2.5])
