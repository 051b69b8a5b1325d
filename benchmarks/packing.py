"""`--per-gpu auto` against the best fixed number, with the time to learn counted. No real GPU takes part.

`simulated` drives the real policy with a seeded simulator. `processes` runs real processes that contend for a pretend
GPU, through the real command and runner, with a fake NVML. With no argument, both run.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from measuring import report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import pretend_gpu
from harness import Hop, until
from packing_simulator import Simulation, Workload, every_task, loses, scales_to, slower_past

SEEDS = range(100, 110)
FIXED = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
SIZES = (3000, 6000, 15000, 30000)

EIGHT = Workload(every_task(scales_to(8)))
THREE = Workload(every_task(slower_past(3)))
LATE = replace(EIGHT, megabytes=every_task(18000), peak_at=0.5)
TENFOLD = replace(
    EIGHT,
    megabytes=lambda task: SIZES[task % 4],
    parameters=lambda task: {"seed": str(task // 4), "size": str(task % 4)},
)
SIMULATED = [
    ("Scales to eight", EIGHT, 1.1),
    ("Slower past three", THREE, 1.1),
    ("Loses from any sharing", Workload(every_task(loses)), 1.1),
    ("Memory peaks late", LATE, 1.2),
    ("Memory differs tenfold", TENFOLD, 1.2),
    ("Bound by 4 CPUs", Workload(every_task(scales_to(32)), cores=4, cores_per_task=1), 1.1),
]
VARIANTS = [
    ("", {}),
    (", 10 s tasks that report steps", {"seconds": 10, "steps": 50, "reading_seconds": 1}),
]
HARDER = [
    ("Memory peaks late, no GPU readings", replace(LATE, readings="none"), 1.2),
    ("Memory differs tenfold, no GPU readings", replace(TENFOLD, readings="none"), 1.2),
    ("Memory differs tenfold, processes not told apart", replace(TENFOLD, readings="device"), 1.2),
    ("Scales to eight, lengths scatter by 40%", replace(EIGHT, noise=0.4), None),
    ("Slower past three, lengths scatter by 40%", replace(THREE, noise=0.4), None),
    ("Rises ever more slowly, up to 32", Workload(every_task(lambda n: n / (1 + (n - 1) / 6))), None),
]
ALL_SIMULATED = [
    *((name + how, replace(each, **changes), most) for how, changes in VARIANTS for name, each, most in SIMULATED),
    *HARDER,
]

TWO_HUNDRED = ["-p", "seed=1..200"]
GRID = ["-p", "seed=1..50", "-p", f"size={','.join(map(str, SIZES))}"]
PROCESSES = [
    ("Scales to eight", TWO_HUNDRED, ["scales_to=8"], (8, 12, 16), 1.1),
    ("Slower past three", TWO_HUNDRED, ["scales_to=3", "loss=0.15"], (3, 4), 1.1),
    ("Loses from any sharing", TWO_HUNDRED, ["scales_to=1", "loss=0.3"], (1, 2), 1.1),
    ("Memory peaks late", TWO_HUNDRED, ["scales_to=8", "megabytes=18000", "peak_at=0.5"], (4, 5), 1.2),
    ("Memory differs tenfold", GRID, ["scales_to=8", "megabytes={size}"], (3, 4, 5), 1.2),
    ("Bound by the CPUs", TWO_HUNDRED, ["cpu=1", "seconds=0.3"], (2, 3), 1.1),
]
LONG_SECONDS = 60
MOST_OF_THE_GAIN = 1 + 0.75 * (8 - 1)  # As a multiple of one task's speed.


def against_best(row, seed):
    """Return the time of auto over that of the best fixed number, that number, and the failures and reruns."""
    workload, seconds = ALL_SIMULATED[row][1], {}
    for number in FIXED:
        fixed = Simulation(workload, seed, fixed=number).run()
        if fixed.failed or (seconds and fixed.seconds > 1.15 * min(seconds.values())):
            break
        seconds[number] = fixed.seconds
    auto = Simulation(workload, seed).run()
    return auto.seconds / min(seconds.values()), min(seconds, key=seconds.get), auto.failed, auto.reruns


def simulated():
    with ProcessPoolExecutor() as pool:
        for row, (name, _, most) in enumerate(ALL_SIMULATED):
            ratios, best, failed, reruns = zip(*pool.map(against_best, [row] * len(SEEDS), SEEDS), strict=True)
            detail = f"worst seed {max(ratios):.2f}x; best fixed {statistics.median_low(best)}"
            if any(reruns + failed):
                detail += f"; {sum(failed)} failed, {statistics.mean(reruns):.0f} ran again"
            report(f"Simulated: {name}", statistics.mean(ratios), detail, at_most=most)
    long = replace(EIGHT, tasks=16, seconds=LONG_SECONDS, steps=600, start_up=0.01)
    rates = [Simulation(long, seed).run().rates for seed in SEEDS]
    times = [next(now for now, rate in each if rate > MOST_OF_THE_GAIN) for each in rates]
    report_long("Simulated", statistics.mean(times), f"; worst seed {max(times):.1f} s")


def report_long(how, seconds, detail=""):
    work = f"{how}: 16 tasks of {LONG_SECONDS} s, until three quarters of the gain"
    report(work, 100 * seconds / LONG_SECONDS, f"{seconds:.1f} s{detail}", at_most=10, unit="%")


def new_project(scratch):
    hop = Hop(Path(tempfile.mkdtemp(dir=scratch)))
    del hop.env["GPUHOP_CHECK_WIRE"]
    pretend_gpu.install(hop, "nvml")
    hop("run", "--", "true")  # The runner is built once.
    return hop


def sweep(hop, per_gpu, grid, arguments):
    """Return the seconds that a sweep takes, and how many of its tasks failed."""
    began = time.perf_counter()
    status = hop.json(
        "sweep", "--per-gpu", per_gpu, *grid, "--", *pretend_gpu.TASK, "seed={seed}", *arguments, code=None
    )
    return time.perf_counter() - began, status["tasks"]["failed"]


def processes():
    with tempfile.TemporaryDirectory() as scratch:
        for name, grid, arguments, numbers, most in PROCESSES:
            hop = new_project(scratch)
            fixed = {number: sweep(hop, number, grid, arguments) for number in numbers}
            best = min((number for number in numbers if not fixed[number][1]), key=fixed.get)
            runs = [sweep(hop, "auto", grid, arguments) for _ in range(3)]
            seconds, failed = statistics.median(each for each, _ in runs), sum(each for _, each in runs)
            chosen = pretend_gpu.events(hop, "packing")[-1]["best"]
            detail = f"{seconds:.1f} s against {fixed[best][0]:.1f} s for {best}; chose {chosen}; {failed} failed"
            report(f"Processes: {name}", seconds / fixed[best][0], detail, at_most=most)
        long_tasks(new_project(scratch))


def long_tasks(hop):
    arguments = ["seed={seed}", "scales_to=8", f"seconds={LONG_SECONDS}", "steps=600"]
    job = hop.start("sweep", "--per-gpu", "auto", "-p", "seed=1..16", "--", *pretend_gpu.TASK, *arguments)
    began = until(lambda: pretend_gpu.events(hop, "started"))[0]["time"]
    logs, speed, steps = Path(hop.status()["folder"], "logs"), 0, 0
    while speed <= MOST_OF_THE_GAIN:
        time.sleep(0.5)
        before, steps = steps, sum(log.read_text().count("\n") for log in logs.iterdir())
        speed = (steps - before) / 0.5 * LONG_SECONDS / 600 if before else 0
    report_long("Processes", time.time() - began)
    hop("cancel", job)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["simulated", "processes"]:
        {"simulated": simulated, "processes": processes}[part]()
