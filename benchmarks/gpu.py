"""Sweeps on one real GPU: `--per-gpu auto` against each fixed number, for three models.

Run it with a Python that has gpuhop and a CUDA build of PyTorch. Any other option, such as --mps or --warm, goes to
every sweep.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = Path(__file__).with_name("gpu_models.py").resolve()


def measure(gpu, model, per_gpu, tasks, options):
    """Return the sweep's status, its seconds, and the mean of what nvidia-smi calls utilisation."""
    query = ["nvidia-smi", "-i", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    sweep = ["sweep", "--json", "--on", "local", "-g", "1", "--per-gpu", per_gpu, *options, "-p", f"n=1..{tasks}"]
    with tempfile.TemporaryFile() as samples, subprocess.Popen(query, stdout=samples) as sampler:
        try:
            began = time.perf_counter()
            status = json.loads(gpuhop(*sweep, "--", sys.executable, MODELS, model, "{n}"))
            seconds = time.perf_counter() - began
        finally:
            sampler.terminate()
        samples.seek(0)
        use = [int(word) for word in samples.read().split() if word.isdigit()]
    return status, seconds, f"{statistics.mean(use):.0f}%" if use else "unknown"


def gpuhop(*arguments):
    done = subprocess.run([sys.executable, "-m", "gpuhop", *arguments], capture_output=True, text=True)
    return done.stdout or sys.exit(done.stderr)


def compare(gpu, model, numbers, tasks, options):
    """Print a row for each fixed number up to the first that fails a task, and one for auto."""
    best = None
    for number in numbers:
        status, seconds, use = measure(gpu, model, number, tasks, options)
        failed = status["tasks"]["failed"]
        print_row(model, number, status, seconds, use, f"{failed} failed" if failed else "")
        if failed:
            break
        best = min(best or seconds, seconds)
    status, seconds, use = measure(gpu, model, "auto", tasks, options)
    said = [line[5:].strip() for line in gpuhop("status", status["id"]).splitlines() if line.startswith("auto:")]
    ratio = [f"{seconds / best:.2f}x the best's time"] if best else []
    print_row(model, "auto", status, seconds, use, "; ".join([*ratio, f"{status['tasks']['failed']} failed", *said]))


def print_row(model, per_gpu, status, seconds, use, detail):
    rate = 3600 * status["tasks"]["succeeded"] / seconds
    print(f"| {model} | {per_gpu} | {rate:,.0f} | {use} | {detail} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--models", default="mlp,resnet,large")
    parser.add_argument("--numbers", default="1,2,3,4,6,8,12,16")
    arguments, options = parser.parse_known_args()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("this needs a GPU, and a Python with a CUDA build of PyTorch")
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=gpu, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    subprocess.run(["nvidia-smi", "-i", gpu, "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    print("\n| Model | `--per-gpu` | Tasks an hour | GPU use | Detail |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/none.toml")
        for model in arguments.models.split(","):
            subprocess.run([sys.executable, MODELS, model, "0"], check=True, stdout=subprocess.DEVNULL)  # Fills caches.
            compare(gpu, model, arguments.numbers.split(","), arguments.tasks, options)


if __name__ == "__main__":
    main()
