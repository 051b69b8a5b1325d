"""Time commands side by side, and print the ratios beside their targets."""

import contextlib
import os
import random
import statistics
import subprocess
import time
from pathlib import Path

ROWS = []


def seconds(command, **options):
    began = time.perf_counter()
    subprocess.run(command, shell=isinstance(command, str), check=True, capture_output=True, **options)
    return time.perf_counter() - began


def isolated(argv):
    """Return the command for a network namespace that has only loopback. Ray asks cloud metadata addresses."""
    as_root = ["--map-root-user"] if os.getuid() else []
    return ["unshare", *as_root, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated", *argv]


def race(contenders, rounds):
    """The median time of each. Every round runs them all, in a new order, so that drift falls on all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            contender = contenders[name]
            times[name].append(contender() if callable(contender) else seconds(contender))
    return {name: statistics.median(values) for name, values in times.items()}


def peak_megabytes(command, mark):
    """The wall time, and the highest resident size of any process whose command line holds `mark`."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for folder in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError, IndexError):
                    if folder.name == str(process.pid) or mark.encode() in (folder / "cmdline").read_bytes():
                        peak = max(peak, int((folder / "status").read_text().split("VmHWM:")[1].split()[0]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    assert process.returncode == 0, command
    return time.perf_counter() - began, peak / 1024


def report(work, figure, detail, at_least=None, at_most=None, unit="x"):
    target = "" if at_least is None else f"at least {at_least}{unit}"
    target = target if at_most is None else f"at most {at_most}{unit}"
    is_missed = (at_least is not None and figure < at_least) or (at_most is not None and figure > at_most)
    if not ROWS:
        print("| Work | Result | Target | Detail |\n| --- | --- | --- | --- |")
    ROWS.append(f"| {work} | {figure:.2f}{unit} | {target}{' (missed)' * is_missed} | {detail} |")
    print(ROWS[-1], flush=True)
