"""gpuhop as a user installs it, with real PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


@pytest.fixture
def installed(request, hop):
    venv = hop.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    source = f"git+file://{ROOT}"
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-w", "-o", hop.folder / "dist", ROOT], check=True)
        (source,) = (hop.folder / "dist").iterdir()
    subprocess.run([venv / "bin/pip", "install", "-q", source], check=True)
    packages = json.loads(subprocess.check_output([venv / "bin/pip", "list", "--format=json"]))
    assert len(packages) < 25
    hop.command = venv / "bin/gpuhop"
    return hop


@pytest.mark.parametrize("installed", ["git"], indirect=True)
def test_an_install_from_git_runs_a_job_and_has_its_rules(installed):
    assert "[disk-full]" in installed("run", "--", "sh", "-c", "echo No space left on device; false", code=1).stderr


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_a_training_sweep_survives_the_death_of_its_runner(installed):
    hop = installed
    train = [sys.executable, ROOT / "examples/pytorch/train.py", "--lr", "{lr}", "--seed", "{seed}"]
    job = hop.start(
        "sweep", "-e", "OMP_NUM_THREADS=1", "--slots", "2", "-p", "lr=1e-2,2e-2,3e-2", "-p", "seed=0..7", "--", *train
    )
    until(lambda: hop.status(job)["tasks"]["succeeded"] >= 12, seconds=300)
    hop.kill_runner(job)
    done = [task["task"] for task in hop.tasks(job) if task["state"] == "succeeded"]
    assert (hop.status(job)["state"], len(done) < 24) == ("lost", True)
    folder = Path(hop.json("resume", job)["folder"])
    assert {task["attempts"] for task in hop.tasks(job) if task["task"] in done} == {1}
    results = [json.loads(path.read_text()) for path in folder.glob("out/*/metrics.json")]
    assert len(results) == len(list(folder.glob("out/*/model.pt"))) == 24
    assert min(result["accuracy"] for result in results) > 0.9


def test_bare_torchruns_side_by_side_each_form_their_own_group(hop):
    hop.gpus(4)
    hop.write(
        "ranks.py",
        "import torch.distributed as d\nd.init_process_group('gloo')\nd.barrier()\nprint('world', d.get_world_size())",
    )
    hop("sweep", "--gpus-per-task", "2", "-f", "-", input="torchrun ranks.py\n" * 2)
    assert ["".join(lines).count("world") for lines in hop.outputs()] == [2, 2]
