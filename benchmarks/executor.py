"""`gpuhop.Executor` beside other pools, on this machine. Arguments choose among the measures."""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import isolated, peak_megabytes, race, report, seconds

WORKERS = 2
HEAD = "import sys\ndef call(n):\n    return n\nif __name__ == '__main__':\n    count = int(sys.argv[1])\n"
CHECK = "    assert results == list(range(count))\n"
POOLS = {
    "gpuhop": f"""
    import gpuhop
    with gpuhop.Executor(slots={WORKERS}) as pool:
        results = [future.result() for future in [pool.submit(call, n) for n in range(count)]]
""",
    "ProcessPoolExecutor": f"""
    from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor({WORKERS}) as pool:
        results = [future.result() for future in [pool.submit(call, n) for n in range(count)]]
""",
    "ray": f"""
    import ray
    ray.init(num_cpus={WORKERS}, include_dashboard=False)
    remote = ray.remote(call)
    results = ray.get([remote.remote(n) for n in range(count)])
""",
    "distributed": f"""
    from distributed import Client
    with Client(n_workers={WORKERS}, threads_per_worker=1, dashboard_address=None) as client:
        results = client.gather(client.map(call, range(count)))
""",
    "parsl": f"""
    import parsl
    from parsl.executors import HighThroughputExecutor
    executor = HighThroughputExecutor(max_workers_per_node={WORKERS}, address="127.0.0.1")
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        app = parsl.python_app(call)
        results = [future.result() for future in [app(n) for n in range(count)]]
""",
}
# It holds no more than 1,000 futures, so that what grows is gpuhop's.
STREAM = f"""
import collections, sys, gpuhop
with gpuhop.Executor(slots={WORKERS}) as pool:
    futures = collections.deque()
    for n in range(int(sys.argv[1])):
        futures.append(pool.submit(abs, n))
        if len(futures) > 1000:
            futures.popleft().result()
"""
LATENCY = """
import sys, time, gpuhop
def call(n):
    return n
with gpuhop.Executor(on=sys.argv[1], slots=1) as pool:
    pool.submit(call, 0).result()
    for n in range(100):
        time.sleep(0.1)
        began = time.perf_counter()
        pool.submit(call, n).result()
        print(1000 * (time.perf_counter() - began))
"""
SHARED = f"""
import os, gpuhop
data = os.urandom(100_000_000)
with gpuhop.Executor(slots={WORKERS}) as pool:
    assert list(pool.map(lambda data, n: data[n], [data] * 1000, range(1000))) == list(data[:1000])
"""


def newest_job():
    return max(Path(os.environ["GPUHOP_HOME"]).glob("jobs/*"), key=lambda job: (job / "job.json").stat().st_mtime)


def trivial_calls():
    commands = {}
    for name, body in POOLS.items():
        if name == "ProcessPoolExecutor" or importlib.util.find_spec(name):
            Path(f"with_{name}.py").write_text(HEAD + body + CHECK)
            commands[name] = isolated([sys.executable, f"with_{name}.py", "10000"])
    times = race(commands, rounds=3)
    ours, standard = times.pop("gpuhop"), times.pop("ProcessPoolExecutor")
    detail = f"{ours:.1f} s against " + ", ".join(f"{name} {value:.1f} s" for name, value in times.items())
    if times:
        report("10,000 trivial calls: rate against the fastest peer", min(times.values()) / ours, detail, at_least=2)
    report("The same: time against `ProcessPoolExecutor`", ours / standard, f"against {standard:.1f} s", at_most=4)


def latency(target="local"):
    """Return the median and the 95th percentile of the milliseconds from a call to its answer."""
    printed = subprocess.run([sys.executable, "-c", LATENCY, target], capture_output=True, check=True).stdout
    times = list(map(float, printed.split()))
    return statistics.median(times), statistics.quantiles(times, n=20)[-1]


def one_call():
    median, slow = latency()
    report("One call and its answer, on an idle worker", median, f"95% within {slow:.1f} ms", at_most=5, unit=" ms")


def many_calls():
    (small_time, small), (large_time, large) = (
        peak_megabytes([sys.executable, "-c", STREAM, str(count)], os.environ["GPUHOP_HOME"])
        for count in (10_000, 100_000)
    )
    detail = f"{large_time:.1f} s against {small_time:.1f} s"
    report("100,000 calls: time against 10,000", large_time / small_time, detail, at_most=10)
    files = len(list(newest_job().rglob("*")))
    detail = f"{large:.0f} MB against {small:.0f} MB; {files} files and folders in all"
    report("The same: the largest process", large / small, detail)


def shared_argument():
    took = seconds([sys.executable, "-c", SHARED])
    stored = sum(path.stat().st_size for path in newest_job().rglob("*") if path.name != "runner.pyz") / 1e8
    report("1,000 calls that share 100 MB: the job's size against that", stored, f"{took:.0f} s", at_most=1.1)


def main():
    measures = {"trivial": trivial_calls, "latency": one_call, "many": many_calls, "shared": shared_argument}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/config.toml")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # Parsl starts its workers by name.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.chdir(scratch)
        for name in sys.argv[1:] or measures:
            measures[name]()


if __name__ == "__main__":
    main()
