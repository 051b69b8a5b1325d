"""The Hydra launcher on this machine, with the real Hydra."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import hydra_project
from gpuhop.api.keywords import MapOptions

pytestmark = pytest.mark.frameworks

OPTUNA_SWEEPER = Path(__file__).parents[2] / ".tools/hydra-optuna"


def test_the_plugin_has_every_keyword_and_does_not_import_gpuhop(hop):
    hydra_project.add_to(hop)
    argv = [sys.executable, "-Ximporttime", "app.py", "hydra/launcher=gpuhop", "--cfg=hydra", "-phydra.launcher"]
    done = subprocess.run(argv, cwd=hop.cwd, env=hop.env, capture_output=True, text=True, check=True)
    settings = set(yaml.safe_load(done.stdout))
    own = {"_target_", "target", "python", "progress", "max_tasks_per_child"}
    assert settings == (set(MapOptions.__annotations__) - {"on", "jobs"}) | own
    assert "gpuhop" not in done.stderr.split()


def test_a_job_that_raises_is_a_failed_task_with_its_overrides(hop):
    hop.gpus(1)
    hydra_project.add_to(hop)
    said = hydra_project.run(hop, "hydra.launcher.per_gpu=3", "x=13,2", "model=small,large", "+note='a b'", code=1)
    assert "ValueError: x is unlucky" in said
    assert {name: (each["x"], each["depth"]) for name, each in hydra_project.seen(hop).items()} == {
        "2": (2, 2),
        "3": (2, 50),
    }
    status, tasks = hop.status("app"), hop.tasks()
    assert (status["state"], [task["state"] for task in tasks]) == ("failed", ["failed"] * 2 + ["succeeded"] * 2)
    assert tasks[1]["parameters"] == {"x": "13", "model": "large", "note": "'a b'"}
    found = hop.json("why")
    assert ("x is unlucky" in found["summary"], "resume" in found["fix"]) == (True, False)
    assert "its own copy of your script's functions" in hop("resume", "app", "-e", "MENDED=1").stderr
    assert len(hydra_project.seen(hop)) == 4
    best = hop.json("report")["best"]
    assert (best["value"], best["parameters"]["x"]) == (0, "2")


def test_the_batches_of_the_optuna_sweeper_share_one_job(hop):
    hydra_project.add_to(hop)
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=2", "x=range(0,5)"]
    hydra_project.run(hop, "hydra.launcher.snapshot=true", *search, env={"PYTHONPATH": str(OPTUNA_SWEEPER)})
    seen, (job,) = hydra_project.seen(hop), hop.json("ls")
    assert (len(seen), {each["job"] for each in seen.values()}, job["state"]) == (6, {job["id"]}, "succeeded")
    (results,) = hop.cwd.glob("multirun/*/*/optimization_results.yaml")
    assert f"best_value: {min((each['x'] - 2) ** 2 for each in seen.values())}" in results.read_text()


@pytest.mark.parametrize(
    ("folder", "subfolder", "expected", "has_warning"),
    [
        ("runs/${x}", "run", {"runs/1/run": 1, "runs/7/run": 7}, False),
        ("runs/all", "../x${hydra:job.num}", {"runs/x0": 1, "runs/x1": 7}, False),
        ("runs", "same", {"runs/same": 1}, True),
    ],
)
def test_folders_come_back_to_where_each_jobs_config_says(hop, folder, subfolder, expected, has_warning):
    hydra_project.add_to(hop)
    folders = [f"hydra.sweep.dir='{folder}'", f"hydra.sweep.subdir='{subfolder}'"]
    said = hydra_project.run(hop, "hydra.launcher.snapshot=true", *folders, "x=1,7")
    found = {
        str(path.parent.relative_to(hop.cwd)): json.loads(path.read_text())["x"]
        for path in hop.cwd.glob("runs/**/seen.json")
    }
    assert (found, "although task 1 wrote one too" in said) == (expected, has_warning)


def test_child_processes_start_the_program_again_with_the_jobs_overrides(hop):
    hydra_project.add_to(hop)
    hop.write("app.py", (hydra_project.PROGRAMS / "hydra_children.py").read_text())
    hydra_project.run(hop, "x=3", "model=large", "-cn", "config")
    assert [(hop.cwd / f"rank{rank}").read_text() for rank in (0, 1)] == ["9 50"] * 2


def test_a_mistake_in_the_settings_has_no_traceback(hop):
    hydra_project.add_to(hop)
    said = hydra_project.run(hop, "+hydra.launcher.on=nowhere", code=1)
    assert said.startswith("gpuhop: error: there is no target 'nowhere'")


def test_a_download_that_loses_its_connection_is_tried_again(hop):
    hydra_project.add_to(hop)
    cut_once = """
import gpuhop, importlib
fetch = importlib.import_module("gpuhop.jobs.fetch")
def cut(*arguments, real=fetch.download_all):
    fetch.download_all = real
    raise gpuhop.Unreachable("the connection was cut")
fetch.download_all = cut
"""
    hop.write("app.py", cut_once + (hop.cwd / "app.py").read_text())
    said = hydra_project.run(hop, "hydra.launcher.snapshot=true", "x=1")
    assert (list(hydra_project.seen(hop)), "warning" in said) == (["0"], False)


def test_hydras_own_launcher_suites(hop):
    hop.write("test_suites.py", (hydra_project.PROGRAMS / "hydra_launcher_suites.py").read_text())
    argv = [sys.executable, "-m", "pytest", "-q", "-n2", f"--basetemp={hop.folder}/suites"]
    done = subprocess.run(argv, cwd=hop.cwd, env=hop.env, capture_output=True, text=True)
    assert (done.returncode, "21 passed" in done.stdout) == (0, True), done.stdout
