"""A PyTorch script is profiled on Slurm before and after a change, and `trace diff` names the change."""

import json
import sys
import sysconfig

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

TRAIN = """
import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimiser = torch.optim.AdamW(model.parameters())
for step in range(20):
    batch = torch.randn(32, 64)
    optimiser.zero_grad()
    model(batch).square().mean().backward()
    optimiser.step()
print("trained")
"""
SORTING = TRAIN.replace("torch.randn(32, 64)", "pool.sort().values[:2048].view(32, 64)").replace(
    "for step", "pool = torch.randn(500_000)\nfor step"
)


@pytest.fixture
def packages(site):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the nodes' Python is 3.11, and must be able to import this environment's PyTorch")
    return site.readable(sysconfig.get_path("purelib"))


def test_trace_diff_names_a_change(site, packages):
    hop = site.add("stat", "login")
    run = ["--profile", "--no-check", "--mem", "2G", "-e", f"PYTHONPATH={packages}", "--", "python3", "train.py"]
    for name, script in (("before", TRAIN), ("after", SORTING)):
        hop.write("train.py", script)
        done = hop("run", "--name", name, *run)
        assert "trained" in done.stdout and "recorded steps 5 to 9" in done.stdout
    assert "aten::sort" in done.stdout
    assert len(hop.json("trace", "after")["steps_us"]) == 5
    named = [line for line in hop("trace", "diff", "before", "after").stdout.splitlines() if "aten::" in line]
    assert "aten::sort" in named[0]
    hop("trace", "diff", "before", "after", "--fail-above", "20", code=1)


def test_ranks_in_a_container_on_two_nodes(site, packages):
    hop = site.add("stat", "login", container="apptainer")
    hop.write("train.py", TRAIN)
    image = ["--image", site.cluster.sif, "--mount", f"{packages}:/torch:ro", "--mount", "/usr/lib:/host-lib:ro"]
    env = ["-e", "PYTHONPATH=/torch", "-e", f"LD_LIBRARY_PATH=/host-lib/{sysconfig.get_config_var('MULTIARCH')}"]
    ranks = ["--nodes", 2, "-g", 1, "--ranks-per-gpu", 1, "--mem", "2G"]
    job = hop.json("run", "--profile", "--no-check", *ranks, *image, *env, "--", "python3", "train.py")["id"]
    names = sorted(path.name for path in hop.cwd.glob(f"gpuhop-out/{job}/out/0/traces/*"))
    assert names == ["rank0.pt.trace.json.gz", "rank1.pt.trace.json.gz"], hop("logs").stdout


def times_the_projects_code(hop, *options):
    hop.write("work.py", "def total(n):\n    return sum(range(n))")
    done = hop("timeit", "--json", "-r", 3, *options, "-s", "from work import total", "total(10)", "total(100_000)")
    assert json.loads(done.stdout)["statements"][1]["ratio"] > 10
    assert hop.json("ls") == []


def test_timeit_on_slurm(site):
    times_the_projects_code(site.add("stat", "login"), "-g", 1, "--mem", "1G")
    assert list(site.shared.glob("stat/jobs/*")) == []


def test_timeit_and_the_hook_in_a_pod(pods):
    hop = pods.target()
    times_the_projects_code(hop, "-g", 0)
    assert pods.get("jobs") == []
    hop.write("torch.py", "")
    done = hop("run", "-g", 0, "--profile", "--no-check", "--", "python3", "-c", "import torch")
    assert "--profile cannot work with this PyTorch" in done.stdout
