"""`--warm` beside xargs, and `map` beside ProcessPoolExecutor and Ray. Arguments choose among: torch, map."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import isolated, peak_megabytes, race, report, seconds

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
SLOTS = len(os.sched_getaffinity(0))
STEP = """
import sys, torch
torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.randn(4, 8)).sum().backward()
optimizer.step()
print(sys.argv[1], model.weight.sum().item(), file=open(sys.argv[2], "a"))
"""
MAPS = {
    "gpuhop": "import gpuhop\nassert sum(gpuhop.map(abs, range({n}), on='local', gpus=0)) == sum(range({n}))",
    "ProcessPoolExecutor": "import concurrent.futures as c\nlist(c.ProcessPoolExecutor().map(abs, range({n})))",
    "ProcessPoolExecutor with a process for each call": (
        "import concurrent.futures as c, multiprocessing as m\n"
        "with c.ProcessPoolExecutor(None, m.get_context('forkserver'), max_tasks_per_child=1) as p:\n"
        "    [each.result() for each in [p.submit(abs, n) for n in range({n})]]"
    ),
    "Ray": (
        "import ray\nray.init(include_dashboard=False, _node_ip_address='127.0.0.1')\n"
        "f = ray.remote(lambda n: abs(n))\nray.get([f.remote(n) for n in range({n})])"
    ),
}


def torch_steps():
    Path("step.py").write_text(STEP)
    seconds([sys.executable, "step.py", "0", "/dev/null"])
    warm = f"{GPUHOP} sweep --on local --warm --slots {SLOTS} -p n=0..199 -- {sys.executable} step.py {{n}} warm"
    times = [seconds(warm)]
    cold = seconds(f"seq 0 199 | xargs -P {SLOTS} -I N {sys.executable} step.py N cold")
    times += [seconds(warm), seconds(warm)]
    assert set(Path("warm").read_text().splitlines()) == set(Path("cold").read_text().splitlines())
    median = sorted(times)[1]
    work = "200 tasks that import torch and take an Adam step: rate against xargs"
    report(work, cold / median, f"{median:.1f} s against {cold:.0f} s, with the same results", at_least=30)


def trivial_calls():
    def program(name, calls):
        return isolated([sys.executable, "-c", MAPS[name].format(n=calls)])

    names = [name for name in MAPS if name != "Ray" or importlib.util.find_spec("ray")]
    ours, peak = peak_megabytes(program("gpuhop", 10_000), "runner.pyz")
    for name, theirs in race({name: program(name, 10_000) for name in names[1:]}, rounds=1).items():
        report(
            f"`map` of 10,000 trivial calls: rate against {name}", theirs / ours, f"{ours:.1f} s against {theirs:.1f} s"
        )
    _, least = peak_megabytes(program("gpuhop", 1000), "runner.pyz")
    report("The same: the largest process against 1,000 calls", peak / least, f"{peak:.0f} MB against {least:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=f"{scratch}/none.toml", OMP_NUM_THREADS="1")
        subprocess.run([GPUHOP, "run", "--on", "local", "--", "true"], check=True, capture_output=True)
        for name, measure in {"torch": torch_steps, "map": trivial_calls}.items():
            if name in sys.argv or not sys.argv[1:]:
                measure()
