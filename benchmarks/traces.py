"""The speed and memory of `trace` on large traces, made of shifted copies of a real one.

Usage: traces.py [--trace FILE] [--hta PYTHON] [--rounds N] [--no-huge]
PYTHON is one that has HolisticTraceAnalysis. The huge case needs 2.1 GB in the temporary folder.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import peak_megabytes, race, report

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
SAMPLE = Path(__file__).resolve().parents[2] / "shared/samples/traces/a100_nccl_rank0.json.gz"
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_gpu_kernel_breakdown(visualize=False)
"""
LINKS = ("correlation", "External id", "external id")


def enlarge(source, path, least_bytes=0, least_copies=0):
    """Each copy has later times, and steps and ids of its own. Returns how many there are."""
    with (gzip.open if source.suffix == ".gz" else open)(source) as file:
        trace = json.load(file)
    events = trace.pop("traceEvents")
    timed = [event for event in events if event.get("ph") == "X"]
    period = int(max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)) + 1
    path.parent.mkdir()
    copies = 0
    with open(path, "w") as file:
        file.write(json.dumps(trace, indent=1)[:-1] + "," * bool(trace) + '"traceEvents": [\n')
        while file.tell() < least_bytes or copies < least_copies:
            file.write(",\n" * bool(copies) + json.dumps(events)[1:-1])
            copies += 1
            for event in events:
                shift(event, period)
        file.write("\n]}")
    return copies


def shift(event, period):
    event["ts"] = event.get("ts", 0) + period
    if step := re.fullmatch(r"ProfilerStep#(\d+)", event.get("name", "")):
        event["name"] = f"ProfilerStep#{int(step[1]) + 1000}"
    for key in LINKS:
        if event.get("args", {}).get(key):
            event["args"][key] += 10_000_000


def kernels(path):
    return json.loads(subprocess.check_output([GPUHOP, "trace", "--json", path]))["kernels"]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--trace", type=Path, default=SAMPLE)
    parser.add_argument("--hta")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-huge", action="store_true")
    options = parser.parse_args()
    if not options.trace.exists():
        sys.exit(f"{options.trace} is not there. Give a PyTorch trace with --trace FILE")
    with tempfile.TemporaryDirectory() as folder:
        large, huge = Path(folder, "large/rank0.json"), Path(folder, "huge/rank0.json")
        copies = enlarge(options.trace, large, least_bytes=200e6)
        assert kernels(large) == copies * kernels(options.trace)
        size = f"{os.path.getsize(large) / 1e6:.0f} MB"
        ours = [GPUHOP, "trace", str(large)]
        contenders = {"ours": ours, "json.load": [sys.executable, "-c", JSON_LOAD, large]}
        if options.hta:
            contenders["HolisticTraceAnalysis"] = [options.hta, "-c", HTA, large.parent]
        times = race(contenders, options.rounds)
        for peer, target in (("json.load", 3), ("HolisticTraceAnalysis", 12)):
            if peer in times:
                detail = f"{times['ours']:.2f} s against {times[peer]:.2f} s"
                report(f"`trace` of {size}: speed against {peer}", times[peer] / times["ours"], detail, at_least=target)
        report(f"`trace` of {size}: peak memory", peak_megabytes(ours, str(large))[1], "", at_most=150, unit=" MB")
        if not options.no_huge:
            enlarge(options.trace, huge, least_copies=10 * copies)
            took, peak = peak_megabytes([GPUHOP, "trace", str(huge)], str(huge))
            report("`trace` of ten times that size: time against it", took / times["ours"], f"{took:.1f} s", at_most=12)
            report("The same: peak memory", peak, "", at_most=150, unit=" MB")


if __name__ == "__main__":
    main()
