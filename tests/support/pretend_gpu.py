"""Set up pretend GPUs, on which real processes contend for time and memory."""

import json
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).parent / "programs/pretend_gpu_task.py"
TASK = [sys.executable, "-S", "-E", str(PROGRAM)]


def build_nvml(folder):
    """Compile the fake NVML into the folder, and return that."""
    source = Path(__file__).parent / "fakes/nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def install(hop, readings, gpus=1):
    """Give `hop` that many. What they hold is read by "nvml", "nvml with host pids", "nvidia-smi" or "nothing"."""
    folder = hop.folder / "pretend"
    folder.mkdir()
    hop.env["PRETEND_GPUS"] = str(folder)
    hop.gpus(gpus, **{"pretend": str(folder)} if readings == "nvidia-smi" else {})
    if readings.startswith("nvml"):
        hop.env["LD_LIBRARY_PATH"] = str(build_nvml(folder))
    if readings.endswith("host pids"):
        hop.env["PRETEND_HOST_PIDS"] = "1"


def events(hop, kind, job=None):
    """The events of one kind in all of a job's journals."""
    journals = sorted(Path(hop.status(job)["folder"]).glob("starts/*/journal.jsonl"))
    found = (json.loads(line) for journal in journals for line in journal.read_text().splitlines())
    return [event for event in found if event["event"] == kind]
