"""`shell` and `forward` through every hop."""

import json
import os
import re
import subprocess
import urllib.error
import urllib.request

import pytest

from attaching import SERVER, Shell, forwarding, get
from harness import until
from servers.layout import PREFIX

pytestmark = pytest.mark.cluster

NOTEBOOKS = PREFIX / "notebooks"
LIBRARIES = f"/lib/{os.uname().machine}-linux-gnu"  # The test image has only those of Python itself.
WITH_NOTEBOOKS = f"n={NOTEBOOKS}; export PYTHONPATH=$n PATH=$n/bin:$PATH JUPYTERLAB_DIR=$n/share/jupyter/lab"


def serve_and_forward(hop, job, text):
    """Starts a server that listens on the job's loopback address alone."""
    start = f"python3 server.py {text} >port 2>&1 </dev/null & until [ -s port ]; do sleep 0.1; done; cat port"
    return forwarding(hop, job, int(hop("shell", job, "--", "sh", "-c", start).stdout))


def test_a_shell_in_apptainer_on_a_slurm_node_is_cut_off_and_entered_again(site):
    hop = site.add("there", "login")
    hop.write("server.py", SERVER)
    first = Shell(hop, "-g", 2, "--image", site.cluster.sif)
    assert first.ask("cat /etc/os-release; echo $CUDA_VISIBLE_DEVICES; touch ~ && echo home").split() == [
        "ID=gpuhop-test",
        "0,1",
        "home",
    ]
    assert first.ask("hostname") in ("n1", "n2")
    first.ask("echo edited > notes.txt")
    first.type("KEPT=yes\n")
    with serve_and_forward(hop, first.job, "a") as (url, _):
        assert get(f"{url}/2000000") == "a" * 2000000
        site.drop_connections()
        assert first.finish() == 255
        assert f"gpuhop shell {first.job}" in first.screen
        until(lambda: site.sockets())
        assert until(lambda: answer_of(url)) == "a"
    again = Shell(hop, first.job)
    assert again.ask("echo $KEPT") == "yes"
    assert (again.leave(), hop.status()["state"]) == (0, "running")
    hop("cancel", first.job)
    assert hop.lines(f"gpuhop-out/{first.job}/notes.txt") == ["edited"]


def answer_of(url):
    try:
        return get(url)
    except OSError:
        return None


def test_a_real_jupyterlab_on_a_slurm_node_runs_a_cell(site):
    from websockets.sync.client import connect

    hop = site.add("there", "login")
    shell = Shell(
        hop,
        "--image",
        site.cluster.sif,
        "--mount",
        NOTEBOOKS,
        "--mount",
        LIBRARIES,
        "--setup",
        WITH_NOTEBOOKS,
        "--jupyter",
    )
    shell.expect("/lab?token=")
    base, token = re.search(r"(http://localhost:\d+)/lab\?token=(\w+)", shell.screen).groups()
    assert "JupyterLab" in get(f"{base}/lab?token={token}")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(f"{base}/api/kernels")
    kernel = json.loads(get(urllib.request.Request(f"{base}/api/kernels?token={token}", b"{}")))
    assert kernel["name"] == "project"
    code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], open('/etc/os-release').read().strip())"
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "u", "version": "5.3"}
    with connect(f"ws{base[4:]}/api/kernels/{kernel['id']}/channels?token={token}", proxy=None) as cells:
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
        cells.send(json.dumps({**request, "channel": "shell"}))
        printed = next(each for each in map(json.loads, cells) if each["header"]["msg_type"] == "stream")
    assert printed["content"]["text"].strip() == "0 ID=gpuhop-test"
    assert shell.leave() == 0
    status = hop.status()
    assert status["state"] == "succeeded"
    assert subprocess.run(["grep", "-rq", token, status["folder"], hop.home]).returncode == 1


def test_tensorboard_on_a_detached_run(site):
    hop = site.add("there", "gpubox-jump")
    job = hop.start("run", "--setup", WITH_NOTEBOOKS, "--tensorboard", "my runs", "--", "sleep", 300)
    with forwarding(hop, job) as (url, _):
        assert json.loads(get(f"{url}/data/logdir")) == {"logdir": "my runs"}


def test_ssh_and_rsync_reach_a_job_by_its_host_name(site):
    hop = site.add("there", "login")
    hop.write("file", "content\n")
    said = hop("shell", "-d", "--ssh", "--name", "dev", "-e", "V=a b").stderr
    config, job = re.search(r"Include (\S+)", said)[1], hop.status()["id"]

    def run(*argv):
        return subprocess.run(argv, env=hop.env, cwd=hop.cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    done = run("ssh", "-F", config, f"gpuhop-{job}", "echo $V $CUDA_VISIBLE_DEVICES; cat file; exit 4")
    assert (done.stdout, done.returncode) == ("a b 0\ncontent\n", 4), done.stderr
    assert run("rsync", "-e", f"ssh -F {config}", "file", "gpuhop-dev:sent").returncode == 0
    assert run("scp", "-F", config, "gpuhop-dev:sent", "back").returncode == 0
    assert hop.lines("back") == ["content"]
    stranger = ["-o", "IdentitiesOnly=yes", "-i", site.cluster.ssh_config.parent / "client_key", "-o", "BatchMode=yes"]
    os.unlink(hop.home / f"ssh/jobs/{job}/client")
    assert "Permission denied" in run("ssh", "-F", config, *stranger, "gpuhop-dev", "true").stderr
    hop("cancel", job)
    hop("rm", "-y", job)
    assert "Host" not in (hop.home / "ssh/config").read_text()


def test_each_node_of_a_shell_can_be_entered(site):
    hop = site.add("there", "login")
    shell = Shell(hop, "--nodes", 2)
    other = hop("shell", shell.job, "--node", 1, "--", "hostname").stdout.strip()
    assert len({other, shell.ask("hostname")}) == 2
    assert "has no node 2" in hop("shell", shell.job, "--node", 2, code=2).stderr
    assert (shell.leave(), hop.status()["state"]) == (0, "succeeded")


@pytest.mark.parametrize(
    ("host", "settings", "image"),
    [
        ("oldbox", {}, None),
        ("gpubox-jump", {"container": "docker"}, "docker_image"),
        ("gpubox", {"container": "podman"}, "docker_image"),
        ("gpubox", {"container": "docker"}, "docker_image_without_python"),
        ("login", {}, "sif_without_python"),
    ],
)
def test_a_shell_in_each_runtime(site, host, settings, image):
    hop = site.add("there", host, **settings)
    shell = Shell(hop, "-e", "V=1", *(["--image", getattr(site.cluster, image)] if image else []))
    assert shell.ask("stty size; echo $V; touch ~ && echo home").split() == ["30", "120", "1", "home"]
    assert ("gpuhop-test" in shell.ask("cat /etc/os-release")) == bool(image)
    assert hop("shell", shell.job, "--", "cat", input="piped").stdout == "piped"
    assert (shell.leave(), hop.status()["state"]) == (0, "succeeded")


SERVICES = {
    "kubernetes": ("pods", lambda pods: pods.target()),
    "runai-1": ("pods", lambda pods: pods.runai(1)),
    "runai-2": ("pods", lambda pods: pods.runai(2)),
    "runpod": ("runpod", lambda runpod: runpod.target()),
    "modal": ("modal", lambda modal: None),
}


@pytest.mark.parametrize("service", ["kubernetes", "runai-1", "runai-2", "runpod", "modal"])
def test_a_shell_a_sync_and_a_forward_in_a_pod(request, hop, service):
    fixture, configure = SERVICES[service]
    fake = configure(request.getfixturevalue(fixture))
    hop.write("unchanged", "")
    shell = Shell(hop, "-y")
    assert shell.ask("stty size; echo $CUDA_VISIBLE_DEVICES; echo edited > notes.txt").split() == ["30", "120", "0"]
    hop.write("server.py", SERVER)
    hop("shell", shell.job, "--sync", "-d")
    with serve_and_forward(hop, shell.job, "b") as (url, _):
        assert get(f"{url}/1000000") == "b" * 1000000
    assert (shell.leave(), hop.status()["state"]) == (0, "succeeded")
    assert sorted(os.listdir(hop.cwd / "gpuhop-out" / shell.job)) == ["notes.txt", "port"]
    if service.startswith("runai"):
        submit = next(call for call in fake.calls() if "--command" in call)
        assert "--interactive" in submit if service == "runai-1" else submit[:2] == ["workspace", "submit"]
