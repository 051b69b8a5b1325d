"""Pruning, and the cost of reading metrics. Arguments choose among: asha, ray, latency, watching, report."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import isolated, peak_megabytes, report, seconds
from warm import GPUHOP, SLOTS

HERE = Path(__file__).resolve().parent
SEEDS = (1, 2, 3)
SPACE = ["-p", "lr=loguniform(1e-5,1e-1)", "-p", "width=choice(16,32,64,128)", "-p", "decay=loguniform(1e-4,1)"]
TRAIN = [sys.executable, str(HERE / "search_model.py"), "{lr}", "{width}", "{decay}"]
PRINTS = """
import random, sys, time
for step in range(10**6):
    print(f"step {step} | loss: {random.random():.4f} | lr: 1e-3 | val_acc: {step / 1000}")
    time.sleep(float(sys.argv[1]))
"""
TIMES_ITS_STOP = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(f"delay={time.time() - printed}")))
time.sleep(0.3 + int(sys.argv[1]) / 137)
printed = time.time()
print(f"loss={sys.argv[1]}")
time.sleep(5 * bool(int(sys.argv[1])))
"""


def gpuhop(*arguments):
    return json.loads(
        subprocess.run([GPUHOP, arguments[0], "--json", *arguments[1:]], check=True, capture_output=True).stdout
    )


def search(seed, *options):
    """Return the wall time of a search of 64 samples, and its report."""
    sweep = [GPUHOP, "sweep", "--warm", "--slots", str(SLOTS), "--samples", "64", "--sample-seed", str(seed), *SPACE]
    return seconds([*sweep, "--maximize", "val_acc", *options, "--", *TRAIN]), gpuhop("report")


def listed(figures, form):
    return ", ".join(format(figure, form) for figure in figures)


def against_no_pruning():
    shares, losses = [], []
    for seed in SEEDS:
        (_, whole), (_, pruned) = search(seed), search(seed, "--prune", "asha")
        slot_time = [sum(task["seconds"] for task in each["task_list"]) for each in (pruned, whole)]
        shares.append(slot_time[0] / slot_time[1])
        losses.append(100 * (1 - pruned["best"]["value"] / whole["best"]["value"]))
    work = "ASHA on 64 samples: slot time against no pruning"
    report(work, statistics.median(shares), f"by seed: {listed(shares, '.2f')}", at_most=0.33)
    report(
        "The same: how much worse its best is, at most",
        max(losses),
        f"by seed: {listed(losses, '.2f')}",
        at_most=1,
        unit="%",
    )


def against_ray():
    ours, theirs = [], {"default": [], "reuse": []}
    for seed in SEEDS:
        wall, found = search(seed, "--prune", "asha")
        ours.append(wall)
        Path("samples.json").write_text(json.dumps([task["parameters"] for task in found["task_list"]]))
        for mode, times in theirs.items():
            command = isolated([sys.executable, str(HERE / "search_ray_peer.py"), "samples.json", mode])
            times.append(seconds(command, env={**os.environ, "PYTHONPATH": str(HERE), "RAY_USAGE_STATS_ENABLED": "0"}))
    for mode, name in (("default", "Ray Tune's ASHA"), ("reuse", "Ray Tune's ASHA with `reuse_actors`")):
        ratio = statistics.median(their / our for our, their in zip(ours, theirs[mode], strict=True))
        report(
            f"That search: rate against {name}",
            ratio,
            f"{listed(ours, '.0f')} s against {listed(theirs[mode], '.0f')} s",
            at_least=2,
        )


def latency():
    Path("stop.py").write_text(TIMES_ITS_STOP)
    gpuhop(
        "sweep",
        "--slots",
        "1",
        "--minimize",
        "loss",
        "--prune",
        "asha",
        "-p",
        "n=0..40",
        "--",
        sys.executable,
        "stop.py",
        "{n}",
    )
    delays = [task["metrics"]["delay"] for task in gpuhop("report")["task_list"][1:]]
    report(
        "From a losing value to the signal, at most",
        max(delays),
        f"median {statistics.median(delays):.2f} s",
        at_most=0.2,
        unit=" s",
    )


def runner_share(pause, *options):
    """Return the percentage of a core that the runner takes while 64 tasks print a line after each such pause."""
    Path("prints.py").write_text(PRINTS)
    job = gpuhop(
        "sweep",
        "-d",
        "--slots",
        "64",
        *options,
        "-p",
        "n=0..63",
        "--",
        sys.executable,
        "-S",
        "prints.py",
        str(pause),
        "{n}",
    )

    def cpu_seconds():
        fields = Path(f"/proc/{job['native_id']}/stat").read_text().rpartition(") ")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    time.sleep(5)
    before = cpu_seconds()
    time.sleep(20)
    used = cpu_seconds() - before
    assert gpuhop("status", job["id"])["tasks"]["running"] == 64
    gpuhop("cancel", job["id"])
    return 100 * used / 20


def watching():
    options = ["--maximize", "val_acc", "--prune", "asha", "--stop-on-nan", "--task-idle", "1h"]
    for pause, rate in ((1, "a line"), (0.1, "10 lines")):
        detail = f"{runner_share(pause):.1f}% with no option that reads metrics"
        work = f"The runner's share of a core, reading 64 tasks that each print {rate} a second"
        report(work, runner_share(pause, *options), detail, at_most=5, unit="%")


def large_report():
    Path("whole.log").write_bytes(
        subprocess.run([*TRAIN[:2], "0.01", "32", "0"], check=True, capture_output=True).stdout
    )
    gpuhop(
        "sweep",
        "--slots",
        "4",
        "-p",
        "n=0..999",
        "-p",
        "seed=0..9",
        "--",
        "sh",
        "-c",
        "cat whole.log; echo test acc: 0.{n}{seed}",
    )
    for options in ([], ["--over", "seed"], ["--sort", "max:val_acc"], ["--html", "page.html"]):
        wall, peak = sorted(peak_megabytes([GPUHOP, "report", *options], "no other process") for _ in range(3))[1]
        work = f"`{' '.join(['report', *options])}` of 10,000 tasks with that model's log"
        report(work, wall, f"{peak:.0f} MB, of at most 150", at_most=5, unit=" s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/none.toml", OMP_NUM_THREADS="1")
        gpuhop("run", "--", "true")
        measures = {
            "asha": against_no_pruning,
            "ray": against_ray,
            "latency": latency,
            "watching": watching,
            "report": large_report,
        }
        for name, measure in measures.items():
            if name in sys.argv or not sys.argv[1:]:
                measure()
