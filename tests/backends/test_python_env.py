"""Python environments and `--setup` on clusters, in containers and in pods, with the real installers."""

import json
import shutil
from pathlib import Path

import pytest

from harness import until
from servers.layout import PREFIX
from sites import use_runtime
from wheels import make_wheel, make_wheelhouse

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

SHOW = ["--", "python", "-c", "import sys, alpha; print(alpha.VERSION, sys.prefix)"]
SYSTEM_PACKAGES = "/usr/lib/python3/dist-packages"  # The test image has none, and so no pip.
FROM_FILE = ["--python-env", "requirements.txt"]


@pytest.fixture
def project(hop):
    """Give the project a requirements.txt that needs only the wheels beside it."""
    make_wheelhouse(hop.cwd / "wheels")
    hop.write("requirements.txt", "--no-index\n-f wheels\nbeta\n")
    return hop


def test_shards_and_nodes_share_a_build_that_is_made_before_anything_is_queued(site, project):
    hop = site.add("s", "login")
    done = hop("sweep", "-d", "--jobs", 2, "--nodes", 2, *FROM_FILE, "-p", "n=0..3", *SHOW, "{n}")
    job = done.stdout.strip()
    assert ("on login, from requirements.txt" in done.stderr, len(site.slurm_jobs(job))) == (True, 2)
    hop("wait", job)
    assert len({lines[0] for lines in hop.outputs()}) == 1
    hop.write("requirements.txt", "--no-index\nmissing\n")
    failed = hop.json("run", *FROM_FILE, *SHOW, code=1)
    assert ("No matching distribution found for missing" in failed["reason"], site.slurm_jobs(failed["id"])) == (
        True,
        [],
    )


def test_with_nodes_of_another_architecture_it_is_built_in_the_job_and_once(site, project):
    hop = site.add("s", "login")
    site.drop_in("login", "scontrol", '#!/bin/sh\n/usr/bin/scontrol "$@" | sed "s/Arch=[^ ]*/Arch=ppc64le/"\n')
    done = hop("run", "--nodes", 2, *FROM_FILE, *SHOW)
    assert done.stderr.index("are ppc64le and its login node") < done.stderr.index("gpuhop: job ")
    logs = "".join(path.read_text() for path in Path(hop.status()["folder"]).glob("starts/*/setup.*.log"))
    assert (logs.count("building the"), len(set(done.stdout.splitlines()))) == (1, 1)


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis", "docker"])
def test_in_an_image_it_adds_to_the_images_packages(site, project, runtime):
    options = [*use_runtime(site, runtime)[1], *FROM_FILE]
    shutil.copytree(f"{SYSTEM_PACKAGES}/pip", site.shared / "of-image/pip")
    (site.shared / "of-image/built_in.py").write_text("")
    options += ["--mount", f"{site.shared}/of-image:{SYSTEM_PACKAGES}"]
    command = ["--", "python", "-c", "import built_in, beta; print('imported')"]
    runs = [project("run", *options, *command) for _ in range(2)]
    assert [("imported" in done.stdout, "building" in done.stderr) for done in runs] == [(True, True), (True, False)]


def test_an_image_without_python_is_told_so(site, project):
    done = project("run", *use_runtime(site, "apptainer", has_python=False)[1], *FROM_FILE, *SHOW, code=1)
    assert "need an image that has Python" in done.stderr


@pytest.mark.parametrize("has_volume", [True, False])
def test_in_pods_it_is_built_beforehand_if_it_can_last(pods, project, has_volume):
    with_pip = {"mounts": [f"{SYSTEM_PACKAGES}:{SYSTEM_PACKAGES}:ro"]}
    pods.with_claim(**with_pip) if has_volume else pods.target(**with_pip)
    runs = [project("run", "-g", 0, *FROM_FILE, *SHOW) for _ in range(2)]
    assert [done.stdout.split()[0] for done in runs] == ["2.0"] * 2
    said = [("env stage" in done.stderr, "nothing lasts between jobs" in done.stderr) for done in runs]
    assert said == ([(True, False), (False, False)] if has_volume else [(False, True)] * 2)
    if has_volume:
        assert [each["title"] for each in json.loads(project("python-env", "ls", "--json").stdout)] == [
            "requirements.txt"
        ]


@pytest.mark.parametrize("service", ["runpod", "modal"])
def test_where_gpus_are_paid_for_it_is_built_without_one(request, project, service):
    fake = request.getfixturevalue(service)
    if service == "runpod":
        fake.add_volume("mine", "EU-RO-1", 10)
        fake.target(volume="mine")
    runs = [
        project("run", "-y", "-g", "h100-sxm:1" if service == "runpod" else "H100:1", *FROM_FILE, *SHOW)
        for _ in range(2)
    ]
    assert [(done.stdout.split()[0], "env stage" in done.stderr) for done in runs] == [("2.0", True), ("2.0", False)]
    assert service != "runpod" or [pod.gpu_count for pod in fake.pods if "-env-" in pod.name] == [0]


def test_a_shell_and_a_map_on_slurm_wait_for_the_build(site, project):
    hop = site.add("s", "login")
    job = hop.start("shell", *FROM_FILE)
    assert len(site.slurm_jobs(job)) == 1
    assert hop("shell", job, *SHOW).stdout.startswith("2.0 ")
    program = "print(list(gpuhop.map(lambda name: __import__(name).VERSION, ['gamma'], python_env='requirements.txt', pip='gamma')))"
    assert hop.python(program).stdout == "['1.0']\n"


def with_conda(site, tool):
    """Add a target that has that tool, and return the options that keep it to a channel on the disk."""
    site.add("t", "gpubox")
    return [f"--env={variable}" for variable in site.conda("gpubox", tool)]


@pytest.mark.parametrize("tool", ["conda", "micromamba"])
def test_condas_file_gives_its_python_and_pips_packages(site, project, tool):
    options = ["--python-env", "environment.yml", *with_conda(site, tool)]
    dependencies = "dependencies:\n  - python=3.12\n  - pip:\n    - -r requirements.txt\n"
    project.write(
        "environment.yml",
        f"name: mine\nchannels: [{site.shared.as_uri()}/conda-forge]\n{dependencies}variables:\n  MODE: 010\n",
    )
    show = "import os, sys, beta; print(sys.version_info[:2], os.environ['MODE'], os.environ['CONDA_PREFIX'] == sys.prefix)"
    assert project("run", *options, "--", "python", "-c", show).stdout == "(3, 12) 010 True\n"


def test_a_python_that_the_target_lacks_comes_from_conda(site, project):
    project.write(".python-version", "3.12\n")
    done = project(
        "run", *FROM_FILE, *with_conda(site, "conda"), "--", "python", "-c", "import beta, sys; print(sys.version)"
    )
    assert done.stdout.startswith("3.12.")


def test_conda_activate_works_in_setup(site):
    hop = site.add("s", "login", setup=[f"export PATH=$PATH:{PREFIX}/conda/condabin"])
    done = hop("run", "--setup", f"conda activate {PREFIX}/py36", "--", "python", "-V")
    assert done.stdout.startswith("Python 3.6")
    assert (
        "Could not find conda environment" in hop("run", "--setup", "conda activate nope", "--", "true", code=1).stderr
    )


def test_nodes_take_turns_at_a_setup_that_installs(site):
    hop = site.add("s", "login")
    wheel = make_wheel(hop.cwd, "alpha")
    line = f"mkdir turn && python3 -m venv .venv && . .venv/bin/activate && pip install -q --no-index {wheel.name} && rmdir turn"
    assert len(hop("run", "--nodes", 2, "--setup", line, *SHOW).stdout.splitlines()) == 2


def test_any_other_setup_runs_on_all_nodes_at_once(site):
    hop = site.add("s", "login")
    barrier = "touch $(hostname); until [ -e n1 -a -e n2 ]; do sleep 0.1; done"
    job = hop.start(
        "run", "--nodes", 2, "--setup", "python3 -m venv --without-pip .venv", "--setup", barrier, "--", "true"
    )
    until(lambda: hop.status(job)["state"] == "succeeded")
