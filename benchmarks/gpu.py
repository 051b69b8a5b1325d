"""One small-model sweep on one GPU: serially, four at a time, under MPS, and warm as well.

Run it with a Python that has gpuhop and a CUDA build of PyTorch. Its argument is the number of tasks.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import seconds

TRAIN = """
import sys, torch
torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)).cuda()
optimizer = torch.optim.Adam(model.parameters())
inputs, labels = torch.randn(512, 256).cuda(), torch.randint(10, (512,)).cuda()
for _ in range(3000):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
print(f"loss={loss.item()}")
"""
WAYS = [[], ["--per-gpu", "4"], ["--per-gpu", "4", "--mps"], ["--per-gpu", "4", "--mps", "--warm"]]


def measure(gpu, options, tasks):
    """Tasks an hour, and the mean of what nvidia-smi calls utilisation."""
    query = ["nvidia-smi", "-i", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    sweep = [sys.executable, "-m", "gpuhop", "sweep", "--on", "local", "-g", "1", *options, "-p", f"n=1..{tasks}"]
    with tempfile.TemporaryFile() as samples, subprocess.Popen(query, stdout=samples) as sampler:
        try:
            took = seconds([*sweep, "--", sys.executable, "train.py", "{n}"])
        finally:
            sampler.terminate()
            sampler.wait()
        samples.seek(0)
        use = [int(word) for word in samples.read().split() if word.isdigit()]
    return 3600 * tasks / took, f"{statistics.mean(use):.0f}%" if use else "unknown"


def main():
    has_cuda = not subprocess.run(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ).returncode
    if not has_cuda:
        sys.exit("this needs a GPU, and a Python with a CUDA build of PyTorch")
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=gpu, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    print(
        subprocess.check_output(
            ["nvidia-smi", "-i", gpu, "--query-gpu=name,driver_version", "--format=csv,noheader"], text=True
        )
    )
    print("| Options | Tasks an hour | GPU use |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/none.toml")
        Path("train.py").write_text(TRAIN)
        seconds([sys.executable, "train.py", "0"])
        for options in WAYS:
            can_run = "--mps" not in options or shutil.which("nvidia-cuda-mps-control")
            rate, use = (
                measure(gpu, options, int(sys.argv[1]) if sys.argv[1:] else 16) if can_run else (0, "no MPS here")
            )
            print(f"| {' '.join(options) or 'none'} | {rate:,.0f} | {use} |", flush=True)


if __name__ == "__main__":
    main()
