"""These use the machine's own nvidia-smi, MPS and PyTorch. Set GPU_PYTHON to a Python that has a CUDA build."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

PYTHON = os.environ.get("GPU_PYTHON", sys.executable)
COMPUTE = """
import time, torch
x = torch.ones(512, 512, device="cuda")
end = time.time() + {seconds}
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)
while time.time() < end: (x @ x).sum().item()
"""


@pytest.fixture
def real(hop):
    if not shutil.which("nvidia-smi"):
        pytest.skip("no NVIDIA driver")
    if subprocess.run([PYTHON, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True).returncode:
        pytest.skip("no PyTorch that can use a GPU")
    inherited = ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
    hop.env.update({name: os.environ[name] for name in inherited if name in os.environ})
    return hop


def test_a_task_computes_on_the_gpu_that_it_was_given(real):
    devices, uuid = real("run", "--", PYTHON, "-W", "ignore", "-c", COMPUTE.format(seconds=0)).stdout.split()
    query = ["nvidia-smi", "-i", real.tasks()[0]["gpus"], "--query-gpu=uuid", "--format=csv,noheader"]
    assert (devices, subprocess.check_output(query, text=True).strip()) == ("1", f"GPU-{uuid}")


def test_mps_is_really_used(real):
    if not shutil.which("nvidia-cuda-mps-control"):
        pytest.skip("no MPS")
    done = real("sweep", "-g", "1", "--per-gpu", "2", "--mps", "-p", "seconds=10,10", "--", PYTHON, "-c", COMPUTE)
    assert "tasks are using MPS" in done.stderr


def test_warm_tasks_each_make_their_own_cuda_context(real):
    real.write(
        "t.py",
        COMPUTE.format(seconds=0)
        + "torch.optim.Adam([x.requires_grad_()])\nprint(torch.rand(1, device='cuda').item())",
    )
    done = real("sweep", "--warm", "-g", "1", "-p", "n=0..3", "--", PYTHON, "-W", "ignore", "t.py", "{n}")
    assert "tasks run cold" not in done.stderr
    assert len({lines[-1] for lines in real.outputs()}) == 4


def test_auto_reads_the_cards_memory_and_fails_no_task_that_fits_alone(real):
    real.write(
        "t.py",
        """
import time, torch
x = torch.empty(int(0.6 * torch.cuda.get_device_properties(0).total_memory), dtype=torch.uint8, device="cuda")
for step in range(1, 101):
    time.sleep(0.1)
    print(f"step={step} loss={x[:1000].sum().item()}")
""",
    )
    done = real("sweep", "-g", "1", "--per-gpu", "auto", "-p", "n=1..3", "--", PYTHON, "t.py", "{n}")
    assert "chose 1 task on each GPU (limited by GPU memory)" in done.stderr
    assert [task["attempts"] for task in real.tasks()] == [1, 1, 1]
