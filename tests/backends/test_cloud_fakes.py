"""The fakes for rented machines refuse what the real services refuse, and really run what they accept."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import httpx
import pytest

import fake_modal
import fake_runpod
from fake_runpod import contract
from fake_runpod.order import NO_CAPACITY
from harness import until

pytestmark = pytest.mark.cluster

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def rp(tmp_path):
    with fake_runpod.start(tmp_path) as service:
        yield service
    assert service.violations == []


@pytest.fixture
def api(rp):
    with httpx.Client(
        base_url=f"{rp.url}/v2", headers={"Authorization": f"Bearer {rp.key}"}, trust_env=False
    ) as client:
        yield client


def create(api, **fields):
    return api.post("/pods", json={"name": "job", "image": "runpod/base", "gpu": {"id": H100}} | fields)


def mounted(volume):
    return {"network": [{"volumeId": volume.id, "path": "/workspace"}]}


def test_runpod_refuses(rp, api):
    volume = rp.add_volume("data", "EU-RO-1", 10)
    assert api.get("/pods", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert api.get("/pods", headers={"User-Agent": ""}).status_code == 403
    assert api.get("/pods/absent").status_code == 404
    assert api.get("/pods?cursor=bad").status_code == 422
    assert api.get("/catalog/gpus?include=AVAILABILITY").status_code == 400
    assert api.post("/network-volumes", json={"name": "v", "size": 10, "dataCenter": "OC-AU-1"}).status_code == 400
    assert create(api, image="missing").status_code == 422
    assert create(api, cmd=["x" * 102400]).status_code == 413
    assert create(api, mounts=mounted(volume), cloud="COMMUNITY").status_code == 400
    assert create(api, mounts=mounted(volume), dataCenterIds=["US-KS-2"]).status_code == 400
    assert create(api, gpu={"id": H100, "minRamPerGpu": 999}).status_code == 400
    rp.set_stock(H100, None, 0, claimed=8)
    assert api.get(f"/catalog/gpus/{H100}?include=AVAILABILITY&product=POD").json()["availability"] == "HIGH"
    assert create(api).json()["detail"] in NO_CAPACITY
    rp.balance = 1
    assert create(api).status_code == 402
    assert rp.pods == []


@pytest.mark.skipif(not contract.SPEC.exists(), reason="needs RunPod's OpenAPI file")
def test_runpod_keeps_to_its_schema(rp, api):
    assert create(api, imageName="from v1").status_code == 422
    assert "imageName" in rp.violations.pop()
    rp.add_volume("data", "EU-RO-1", 10)
    for path in (
        "/catalog/gpus?include=AVAILABILITY&product=POD&count=8&cloud=COMMUNITY",
        "/catalog/cpus?include=AVAILABILITY&product=POD",
        "/catalog/datacenters?include=GPU_AVAILABILITY,CPU_AVAILABILITY",
        "/network-volumes",
        "/account/ssh-keys",
    ):
        assert api.get(path).status_code == 200


def test_runpod_faults_and_pages(rp, api):
    rp.boot_delay, rp.page_size = 60, 1
    rp.add_foreign_pod("theirs")
    rp.fault(429, nth=2)
    rp.fault("drop", "POST", "/v2/pods", after=True)
    with pytest.raises(httpx.RemoteProtocolError):
        create(api)
    assert api.get("/pods").headers["Retry-After"] == "1"
    first = api.get("/pods").json()
    second = api.get("/pods", params={"cursor": first["pagination"]["nextCursor"]}).json()
    assert [pod["name"] for pod in first["pods"] + second["pods"]] == ["job", "theirs"]
    assert not second["pagination"]["hasNextPage"]
    rp.fault("hang")
    with pytest.raises(httpx.ReadTimeout):
        api.get("/pods", timeout=0.2)


def test_a_finished_container_restarts_wiped_and_goes_on_billing(rp, api):
    volume = rp.add_volume("data", "EU-RO-1", 10)
    script = "test -e /usr/mark && echo kept || echo wiped; touch /usr/mark; echo ran >>/workspace/runs"
    pod_id = create(api, entrypoint=["sh", "-c"], cmd=[script], mounts=mounted(volume)).json()["id"]
    with api.stream("GET", f"/pods/{pod_id}/logs?source=container") as reply:
        lines = (json.loads(line[5:])["line"] for line in reply.iter_lines() if line.startswith("data:"))
        assert [next(lines), next(lines)] == ["wiped", "wiped"]
    until(lambda: (volume.path / "runs").read_text().startswith("ran\nran\n"))
    assert rp.billing() == rp.pods and rp.bill() > 0
    assert api.delete(f"/pods/{pod_id}").status_code == 204
    assert rp.billing() == [] and not Path("/usr/mark").exists()


def test_an_official_image_answers_ssh(rp, api, tmp_path):
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    env = {"PUBLIC_KEY": key.with_suffix(".pub").read_text()}
    pod = create(api, image="runpod/no-python", gpu={"id": H100, "count": 2}, ports=["22/tcp"], env=env).json()
    assert pod["ssh"]["direct"] is None
    port = until(lambda: api.get(f"/pods/{pod['id']}").json()["ssh"]["direct"])["port"]
    ssh = ["ssh", "-F", "none", "-i", key, "-p", str(port), "-oBatchMode=yes", "-oStrictHostKeyChecking=accept-new"]
    ssh += [f"-oUserKnownHostsFile={tmp_path}/known", "root@127.0.0.1", "command -v python3; nvidia-smi -L"]
    cards = until(lambda: subprocess.run(ssh, capture_output=True, text=True).stdout)
    assert [line.partition(" (")[0] for line in cards.splitlines()] == [f"GPU 0: {H100}", f"GPU 1: {H100}"]


@pytest.mark.parametrize(
    ("way", "status"), [("delete", "TERMINATED"), ("graphql", "TERMINATED"), ("runpodctl", "EXITED")]
)
def test_a_pod_ends_itself_only_as_allowed(rp, api, way, status):
    rp.pod_key_may = {way}
    script = f"""
        call() {{ curl -s -H "Authorization: Bearer $RUNPOD_API_KEY" "$@"; }}
        call -X DELETE {rp.url}/v2/pods/$RUNPOD_POD_ID
        call {rp.url}/graphql --json '{{"query": "mutation {{ podTerminate(input: {{podId: \\"'$RUNPOD_POD_ID'\\"}}) }}"}}'
        runpodctl pod stop $RUNPOD_POD_ID
    """
    api.post(
        "/pods",
        json={"name": "job", "image": "debian", "cpu": {"id": "cpu3c", "vcpuCount": 2}, "cmd": ["sh", "-c", script]},
    )
    until(lambda: not rp.billing())
    assert [(pod.status, pod.ended_by, pod.starts) for pod in rp.pods] == [(status, way, 1)]


PRELUDE = """
import datetime, io, os, modal, pytest
from modal.exception import *
app = modal.App.lookup("app", create_if_missing=True)
image = modal.Image.from_registry("debian").entrypoint([])
def create(script, **options):
    return modal.Sandbox.create("sh", "-c", script, **{"app": app, "image": image} | options)
"""


@pytest.fixture
def m(tmp_path):
    with fake_modal.start(tmp_path) as service:
        yield service
    assert service.violations == []


def sdk(m, script, **env):
    """Runs the script against the real SDK, in a process that knows of no other server."""
    argv = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.run(argv, env=m.env | {"MODAL_SANDBOX_V2": "0"} | env, capture_output=True, text=True)


def test_modal_refuses(m):
    assert "AuthError" in sdk(m, "", MODAL_TOKEN_SECRET="as-wrong").stderr
    m.fail_next("SandboxCreate", after=True)
    script = """
        pytest.raises(ServiceError, create, "sleep 60", name="job")
        pytest.raises(AlreadyExistsError, create, "true", name="job")
        for wrong in ({"gpu": "H101"}, {"gpu": "H100:9"}, {"gpu": "A10:8"}, {"timeout": 86401}):
            pytest.raises(InvalidError, create, "true", **wrong)
        pytest.raises(ImageBuildError, create, "true", image=modal.Image.from_registry("missing"))
        pytest.raises(NotFoundError, create, "true", secrets=[modal.Secret.from_name("absent")])
        pytest.raises(NotFoundError, create, "true", volumes={"/data": modal.Volume.from_name("absent")})
        pytest.raises(NotFoundError, modal.Sandbox.from_name, "app", "absent", include_terminated=True)
    """
    assert sdk(m, script).stderr == ""
    assert [sandbox.name for sandbox in m.running()] == ["job"]


def test_a_sandbox_runs_with_its_volume_cards_and_streams(m):
    script = """
        volume, large = modal.Volume.from_name("data", create_if_missing=True), os.urandom(9 << 20)
        with volume.batch_upload(force=True) as batch:
            batch.put_file(io.BytesIO(large), "/in/large")
            batch.put_file(io.BytesIO(b""), "/in/empty")
        options = {"volumes": {"/data": volume}, "workdir": "/data", "secrets": [modal.Secret.from_dict({"A": "a"})]}
        command = "nvidia-smi -L | wc -l; read word; cp in/large out; echo $A $word >&2; exit 3"
        sandbox = create(command, name="job", tags={"by": "me"}, gpu="H100:2", **options)
        assert next(iter(sandbox.stdout)) == "2\\n"
        assert [entry.message for entry in sandbox.logs.tail()] == ["2\\n"]
        assert [each.object_id for each in modal.Sandbox.list(app_id=app.app_id, tags={"by": "me"})] == [sandbox.object_id]
        sandbox.stdin.write("go\\n")
        sandbox.stdin.drain()
        assert list(sandbox.stderr) == ["a go\\n"]
        again = modal.Sandbox.from_name("app", "job", include_terminated=True)
        assert (again.poll(), again.status().termination_reason.value) == (3, "failed")
        since = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
        assert [entry.source for entry in again.logs.fetch(since=since)] == ["stdout", "stderr"]
        assert b"".join(volume.read_file("out")) == large
        volume.remove_file("in", recursive=True)
        assert [entry.path for entry in volume.listdir("/", recursive=True)] == ["out"]
        reader = create("touch /data/new", volumes={"/data": volume.with_mount_options(read_only=True)})
        assert "Read-only" in reader.stderr.read()
    """
    assert sdk(m, script).stderr == ""


def test_a_sandbox_says_why_it_ended(m):
    script = """
        create("sleep 60", timeout=1)
        create("sleep 60").terminate()
        create("sleep 60")
        next(iter(create("trap 'echo interrupted; exit' INT; echo ready; sleep 60 & wait").stdout))
    """
    assert sdk(m, script).stderr == ""
    m.end(m.sandboxes[2], "memory_limit")
    m.preempt(m.sandboxes[3])
    assert [sandbox.log.text() for sandbox in m.sandboxes] == ["", "", "", "ready\ninterrupted\n"]
    until(lambda: not m.running())
    m.forget_logs()
    script = f"""
        for sandbox in map(modal.Sandbox.from_id, {[sandbox.id for sandbox in m.sandboxes]}):
            print(sandbox.poll(), sandbox.status().termination_reason.value, *sandbox.stdout, *sandbox.logs.tail())
    """
    assert sdk(m, script).stdout == "124 timeout\n137 user_terminated\n137 memory_limit\n137 preempted\n"
