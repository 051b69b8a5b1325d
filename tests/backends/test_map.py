"""`--warm` and `map` on the clusters, and from a notebook."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from servers.layout import PREFIX

pytestmark = pytest.mark.cluster

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_an_unchanged_pytorch_script_sweeps_warm_on_both_nodes(site):
    packages = site.readable(sysconfig.get_path("purelib"))
    hop = site.add("there", "login")
    hop.write("train.py", (EXAMPLES / "train.py").read_text() + "\nimport sys; print('_gpuhop' in sys.modules)")
    options = ["--nodes", 2, "-g", 2, "--warm", "-e", f"PYTHONPATH={packages}", "-e", "OMP_NUM_THREADS=1"]
    done = hop("sweep", *options, "-p", "seed=0..5", "--", "python3", "train.py", "--lr", "1e-2", "--seed", "{seed}")
    assert "--warm" not in done.stderr
    assert ("on n1 GPU" in done.stderr, "on n2 GPU" in done.stderr) == (True, True)
    assert [lines[-1] for lines in hop.outputs()] == ["True"] * 6


@pytest.mark.parametrize("service", ["site", "modal"])
def test_the_example_runs_with_only_the_target_changed(request, hop, service):
    fixture = request.getfixturevalue(service)
    if service == "site":
        fixture.add("there", "login")
    hop.write("example.py", (EXAMPLES / "map.py").read_text())
    runs = [[sys.executable, "example.py", on] for on in ("local", "there")]
    here, there = (subprocess.run(argv, cwd=hop.cwd, env=hop.env, capture_output=True, text=True) for argv in runs)
    assert (there.stdout, len(here.stdout.splitlines())) == (here.stdout, 3), there.stderr
    assert [(job["target"], job["state"]) for job in hop.json("ls")] == [("there", "succeeded"), ("local", "succeeded")]


NOTEBOOK = """
import json, sys
from jupyter_client.manager import start_new_kernel
kernel, client = start_new_kernel()
seen = []
for cell in sys.argv[1:]:
    client.execute_interactive(cell, output_hook=lambda message: seen.append(message["content"]))
kernel.shutdown_kernel(now=True)
print(json.dumps(seen))
"""


def test_map_from_a_real_notebook_kernel(site):
    hop = site.add("there", "gpubox")
    cells = [
        "import gpuhop\nscale = 6\ndef f(n):\n    return scale // n",
        "print(list(gpuhop.map(f, [1, 2])))",
        "list(gpuhop.map(f, [0]))",
    ]
    env = {**hop.env, "PYTHONPATH": str(PREFIX / "notebooks")}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", NOTEBOOK, *cells], cwd=hop.cwd, env=env))
    printed = "".join(each.get("text", "") for each in seen)
    assert ("[6, 3]" in printed, "] 2 of 2 succeeded" in printed) == (True, True), seen
    (error,) = (each for each in seen if "ename" in each)
    assert (error["ename"], "return scale // n" in "".join(error["traceback"])) == ("ZeroDivisionError", True)
