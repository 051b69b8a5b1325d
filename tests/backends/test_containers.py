import os
from pathlib import Path

import pytest

from harness import until
from sites import use_runtime

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["apptainer", "docker", "podman", "pyxis", "edf"])
def runtime(request):
    return request.param


@pytest.mark.parametrize("has_python", [True, False])
def test_what_arrives_inside_and_what_does_not(site, runtime, has_python):
    host, image = use_runtime(site, runtime, has_python)
    (site.shared / "input").mkdir(0o777)
    (site.shared / "input").chmod(0o777)
    (site.shared / "input/file").write_text("mounted\n")
    script = """
        test -d /etc/ssh || echo inside; cat /mnt/in/file; touch /mnt/in/x 2>/dev/null || echo read-only
        echo "[$PYTHONPATH] $SITE $TOKEN [$CUDA_VISIBLE_DEVICES] $HOME $HF_HOME"
        mkdir -p $HF_HOME && touch $HF_HOME/cached $HOME/seen made
        [ $(df -k /dev/shm | awk 'NR == 2 { print $2 }') -gt 1000000 ] && echo roomy
    """
    options = [*image, "--mount", f"{site.shared}/input:/mnt/in:ro", "--secret", "TOKEN"]
    done = site.hop("run", *options, "--", "sh", "-c", script, env={"TOKEN": "t0k"})
    home, cache = site.cluster.home(host), f"{site.root('t')}/cache/huggingface"
    gpus = "0" if host == "login" else ""
    assert [line for line in done.stdout.splitlines() if not line.startswith("pyxis:")] == [
        "inside",
        "mounted",
        "read-only",
        f"[] set t0k [{gpus}] {home} {cache}",
        "roomy",
    ]
    written = (Path(site.hop.status()["folder"], "code/made"), Path(cache, "cached"), home / "seen")
    assert {path.owner() for path in written} == {site.cluster.user(host)}
    os.unlink(home / "seen")


def test_a_mount_above_the_root_does_not_break_the_job(site):
    hop = site.add("t", "gpubox")
    image = ["--image", site.cluster.sif]
    hop("run", *image, "--mount", f"{site.shared}:ro", "--", "sh", "-c", f"touch made && ! touch {site.shared}/x")
    assert "would hide" in hop.refused("run", *image, "--mount", f"/etc:{site.shared}", "--", "true")


def test_the_hosts_user_packages_are_hidden(site):
    hop = site.add("t", "gpubox")
    probe = ["--", "python3", "-c", "import leak"]
    site.cluster.ssh("gpubox", 'd=$(python3 -m site --user-site); mkdir -p "$d"; touch "$d/leak.py"')
    hop("run", *probe)
    assert "No module named" in hop("run", "--image", site.cluster.sif, *probe, code=1).stdout


@pytest.mark.parametrize("has_python", [True, False])
@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_cancel_leaves_no_container(site, runtime, has_python):
    _, image = use_runtime(site, runtime, has_python)
    job = site.hop.start("run", *image, "--grace", "0.5", "--", "sh", "-c", "trap '' TERM; echo ready; sleep 300")
    until(lambda: site.hop("logs").stdout)
    containers = f"{runtime} ps --all --no-trunc --format '{{{{.Labels}}}}'"
    assert job in site.cluster.ssh("gpubox", containers).stdout
    if not has_python:
        site.cluster.ssh("gpubox", f"kill -9 {site.hop.status()['native_id']}")
    site.hop("cancel", job)
    assert job not in site.cluster.ssh("gpubox", containers).stdout


def test_a_registry_image_is_pulled_once_and_a_bad_one_takes_no_gpu(site):
    hop = site.add("t", "login")
    command = ["run", "--image", site.cluster.registry_image, "--", "test", "!", "-d", "/etc/ssh"]
    assert ["pulling" in hop(*command).stderr for _ in range(2)] == [True, False]
    before = site.slurm_jobs()
    assert "cannot pull" in hop.refused("run", "--image", f"{site.cluster.registry_image}nope", "--", "true")
    assert "does not exist" in hop.refused("run", "--image", "/no/such.sif", "--", "true")
    assert site.slurm_jobs() == before


def test_a_container_that_cannot_start_says_why(site):
    hop = site.add("t", "login", container="pyxis")
    assert "unrecognized option" in hop("run", "--image", "ubuntu:24.04", "--", "true", code=1).stderr
