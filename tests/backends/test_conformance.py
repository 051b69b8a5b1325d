"""What holds on every target. A new backend joins by adding a row to PLACES or SERVICES."""

import json
import subprocess

import pytest

from harness import until

# The host, the target's settings, and the attribute of the cluster that names the image.
PLACES = {
    "ssh": ("gpubox-jump", {}, None),
    "ssh-python3.6": ("oldbox", {}, None),
    "slurm": ("login", {}, None),
    "slurm-apptainer": ("login", {}, "sif"),
    "docker": ("gpubox", {"container": "docker"}, "docker_image"),
    "podman": ("gpubox", {"container": "podman"}, "docker_image"),
    "apptainer-no-python": ("gpubox", {}, "sif_without_python"),
    "docker-no-python": ("gpubox", {"container": "docker"}, "docker_image_without_python"),
}
# The fixture, and what makes the target of it.
SERVICES = {
    "slurm-24.11": ("awkward_site", lambda site: with_time_limit(site.add("there", "login"))),
    "kubernetes": ("pods", lambda pods: pods.target()),
    "kubernetes-volume": ("pods", lambda pods: pods.with_claim()),
    "runai-1": ("pods", lambda pods: pods.runai(1)),
    "runai-2": ("pods", lambda pods: pods.runai(2)),
    "runpod": ("runpod", lambda runpod: runpod.target()),
    "runpod-volume": ("runpod", lambda runpod: runpod.target(volume_size="10G")),
    "modal": ("modal", lambda modal: None),
    "toycloud": ("toycloud", lambda toycloud: None),
    "toyq": ("toyq", lambda make_target: make_target()),
}


def with_time_limit(hop):
    hop.config.write_text(hop.config.read_text() + 'time = "5m"\n')


def targets(names):
    """Return the names as parameters. All but two need the real servers."""
    without_servers = {"local": pytest.mark.runner, "toyq": [pytest.mark.runner, pytest.mark.slow]}
    return [pytest.param(name, marks=without_servers.get(name, pytest.mark.cluster)) for name in names]


@pytest.fixture(params=targets(["local", *PLACES, *SERVICES]))
def on(request, hop):
    if request.param in SERVICES:
        fixture, configure = SERVICES[request.param]
        configure(request.getfixturevalue(fixture))
        hop.config.write_text(hop.config.read_text() + "yes = true\n")
    elif request.param != "local":
        host, settings, image = PLACES[request.param]
        site = request.getfixturevalue("site")
        site.add("there", host, **settings)
        if image:
            hop.write("gpuhop.toml", f'[defaults]\nimage = "{getattr(site.cluster, image)}"')
    return hop


def test_text_secrets_setup_and_the_exit_code(on):
    words = [b"a  b", b"", b"$HOME `id` $(id) $$", b"'\"\\", b"x\ny!", b"=ls %j", "é✓".encode(), b"\xff", b"--json"]
    value, secret = b"v='\xfe $X,\xc3\xa9\\", "s3cr3t 'x'\n$y"
    on.write("döner", "file\n")
    script = 'printf "%s|" "$V" "$SET_UP" "${#TOKEN}" "$@"; cat d*ner; echo warn >/dev/stderr; cat; exit 7'
    options = ["-e", b"V=" + value, "--secret", "TOKEN", "--setup", "export SET_UP='a b'"]
    done = on("run", *options, "--", "sh", "-c", script, "_", *words, text=False, code=7, env={"TOKEN": secret})
    assert done.stdout == b"|".join([value, b"a b", b"13", *words, b"file\nwarn\n"])
    assert on("logs", text=False).stdout == done.stdout
    status = on.json("wait", code=7)
    assert (status["state"], status["exit_code"], bool(status["native_id"])) == ("failed", 7, True)
    assert subprocess.run(["grep", "-rq", "s3cr3t", status["folder"], on.home]).returncode == 1


def test_a_sweep_keeps_files_and_resumes(on):
    script = 'mkdir -p res/deep; echo {n} > res/deep/{n}.txt; echo $GPUHOP_ATTEMPT > $GPUHOP_OUT/a; echo t{n}; [ {n} = 0 -o -n "$FIX" ]'
    done = on("sweep", "--json", "--keep", "res", "--keep", "*.none", "-p", "n=0,1", "--", "sh", "-c", script, code=1)
    status = json.loads(done.stdout)
    home = on.cwd / "gpuhop-out" / status["id"]
    assert status["tasks"] == {
        "total": 2,
        "succeeded": 1,
        "failed": 1,
        "running": 0,
        "pending": 0,
        "pruned": 0,
        "cancelled": 0,
    }
    assert "no file matches *.none" in done.stderr
    assert (home / "res/deep/1.txt").read_text() == "1\n"
    assert on.json("resume", status["id"], "-y", "-e", "FIX=1")["state"] == "succeeded"
    assert [(home / f"out/{n}/a").read_text() for n in (0, 1)] == ["0\n", "1\n"]
    assert on.outputs() == [["t0"], ["t1"]]
    on("rm", status["id"])
    assert on.json("ls") == []


MAPPED = [name for name in ["local", *PLACES, *SERVICES] if "no-python" not in name]


@pytest.mark.parametrize("on", targets(MAPPED), indirect=True)
def test_map(on):
    on.write("work.py", "import gpuhop\ndef call(n):\n    return bytes(100_000 // n)")
    on.python("""
        import work
        first, error, last = gpuhop.map(work.call, [1, 0, 10], return_exceptions=True)
        assert (first, type(error), last) == (bytes(100_000), ZeroDivisionError, bytes(10_000))
    """)


def test_cancel_lets_a_task_save_and_is_no_success(on):
    script = "trap 'sleep 0.3; echo saved; exit 0' TERM; echo up > partial; echo ready; sleep 300 & wait"
    job = on.start("run", "--", "sh", "-c", script)
    until(lambda: on("logs").stdout)
    on("fetch", job, "part*", "--to", "early")
    assert on.lines("early/partial") == ["up"]
    assert on.json("cancel", job)["state"] == "cancelled"
    assert on("logs").stdout == "ready\nsaved\n"
    assert on.json("wait", code=1)["tasks"]["succeeded"] == 0


@pytest.mark.slow
def test_a_time_limit_ends_even_a_stubborn_task(on):
    status = on.json("run", "-t", "4s", "--grace", "0.5", "--", "sh", "-c", "trap '' TERM; sleep 300", code=1)
    assert (status["state"], status["exit_code"]) == ("timeout", None)
