"""These helpers make profiler traces, and find real ones."""

import json
from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[3] / "shared/samples/traces"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the shared samples")
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def cpu(name, ts, dur, cat="cpu_op", tid=1):
    return {"ph": "X", "cat": cat, "name": name, "pid": 99, "tid": tid, "ts": ts, "dur": dur}


def gpu(name, ts, dur, cat="kernel", device=0, stream=7):
    return {**cpu(name, ts, dur, cat, stream), "pid": device, "args": {"device": device}}


def training(steps=3, loading=600, compute=300, comm=0):
    events, length = [], loading + compute + comm
    for step in range(steps):
        at = step * length
        events += [cpu(f"ProfilerStep#{step}", at, length, "user_annotation"), cpu(LOADER, at, loading)]
        events += [gpu("gemm", at + loading, compute), gpu(f"ProfilerStep#{step}", at, 10**6, "gpu_user_annotation")]
        events += [gpu("ncclDevKernel_AllReduce", at + loading + compute, comm, stream=8)] * bool(comm)
    return events


def save(path, events, **metadata):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events, **metadata}))
    return str(path)
