"""Jobs in real pods."""

import json
import os

import pytest

from harness import until

pytestmark = pytest.mark.cluster


def has_ended(pods):
    return any(job["status"].keys() & {"succeeded", "failed"} for job in pods.get("jobs"))


def test_a_sweep_runs_with_the_client_gone_and_its_results_come_home(pods):
    hop = pods.target()
    hop.write("train.py", "import os, sys\nopen(f'{sys.argv[1]}.txt', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])")
    options = ["-g", "2", "--jobs", "2", "--secret", "TOKEN", "--keep", "*.txt", "-p", "n=0..5"]
    done = hop("sweep", "-d", *options, "--", "python3", "train.py", "{n}", env={"TOKEN": "s3cr3t"})
    assert "has no `volume`" in done.stderr
    assert "s3cr3t" not in json.dumps(pods.get("jobs,pods"))
    assert {secret["metadata"]["ownerReferences"][0]["kind"] for secret in pods.get("secrets")} == {"Job"}
    until(lambda: [job["status"].get("succeeded") for job in pods.get("jobs")] == [1, 1])
    status = hop.json("wait")
    assert status["tasks"]["succeeded"] == 6
    assert {hop.lines(f"gpuhop-out/{status['id']}/{n}.txt")[0] for n in range(6)} == {"0", "1"}
    assert pods.get("secrets") == []
    hop("rm", status["id"])
    assert pods.get("jobs") == []


@pytest.mark.parametrize("has_volume", [False, True])
def test_code_and_results_that_are_too_large_for_a_secret_and_a_log(pods, has_volume):
    folder = pods.with_claim() if has_volume else pods.target()
    hop, data = pods.hop, os.urandom(5 << 20)
    hop.write("big.bin", data)
    job = hop.json("run", "--keep", "copy.bin", "--", "sh", "-c", "cp big.bin copy.bin; echo more > other")["id"]
    assert (hop.cwd / f"gpuhop-out/{job}/copy.bin").read_bytes() == data
    if has_volume:
        assert "never downloaded" in hop("rm", job, code=2).stderr
        assert hop.json("fetch", job, "oth*")["files"] == 1
        hop("rm", "-y", job)
        assert list(folder.glob("jobs/*")) == list(folder.glob("blobs/*")) == []
    else:
        assert "only the files that the job kept" in hop("fetch", job, "other", code=1).stderr


@pytest.mark.parametrize("has_volume", [False, True])
def test_a_rotated_log_still_tells_the_whole_result(pods, has_volume):
    pods.with_claim() if has_volume else pods.target(linger="0")
    hop = pods.hop
    script = "case {n} in 1) python3 -c \"print(('x' * 99 + chr(10)) * 120000)\"; touch /tmp/printed; until [ -e /tmp/go ]; do sleep 0.2; done; echo last;; 0) exit 3;; esac"
    hop.start("sweep", "-p", "n=0..2", "--", "sh", "-c", script)
    (pod,) = until(pods.running_pods)
    log = ["-n", pods.name, "logs", pod, "--limit-bytes=100"]
    until(
        lambda: (
            not pods.cluster.kubectl("-n", pods.name, "exec", pod, "--", "ls", "/tmp/printed", check=False).returncode
        )
    )
    until(lambda: '"n":1,' not in pods.cluster.kubectl(*log).stdout)
    pods.cluster.kubectl("-n", pods.name, "exec", pod, "--", "touch", "/tmp/go")
    until(lambda: has_ended(pods))
    assert [(task["state"], task["exit_code"]) for task in hop.tasks()] == [
        ("failed", 3),
        ("succeeded", 0),
        ("succeeded", 0),
    ]
    log = hop("logs", "--task", 1).stdout
    assert log.endswith("\nlast\n")
    assert len(log) == 12_000_006 if has_volume else "are missing here" in log


def test_a_pending_pod_says_why_and_is_found_after_a_change_of_config(pods):
    hop = pods.target()
    job = hop.start("run", "-g", "h100:1000", "--", "true")
    pods.target(namespace="elsewhere")
    until(lambda: "Insufficient nvidia.com/gpu" in hop.status()["reason"])
    assert hop.status()["state"] == "queued"
    assert hop.json("cancel", job)["state"] == "cancelled"
    assert pods.get("jobs,secrets") == []


DEADLINE = '{"spec": {"activeDeadlineSeconds": 4}}'


@pytest.mark.parametrize(
    ("options", "script", "state", "words"),
    [
        (["--image", "localhost/Not-A-Name"], "true", "failed", "image cannot be pulled"),
        (["--image", "{image_without_python}"], "true", "failed", "no Python"),
        (["--mem", "100M"], "python3 -c 'b\"x\" * (400 << 20)'; true", "oom", "--mem"),
        (["--patch", DEADLINE], "trap 'exit 0' TERM; sleep 300 & wait", "timeout", "deadline"),
        (["--requeue"], "exit 75", "failed", "exit code 75"),
    ],
)
def test_true_states_and_no_second_pod(pods, options, script, state, words):
    hop = pods.target()
    options = [word.replace("{image_without_python}", pods.cluster.image_without_python) for word in options]
    status = hop.json("run", *options, "--", "sh", "-c", script, code=None)
    assert (status["state"], words in status["reason"]) == (state, True), status
    until(lambda: all(pod["status"]["phase"] == "Failed" for pod in pods.get("pods")))
    assert len(pods.get("pods")) <= 1


SAVES = "trap 'echo saved > ckpt; exit 0' TERM; cat ckpt; echo up $GPUHOP_ATTEMPT; [ $GPUHOP_ATTEMPT = 0 ] || exit 0; sleep 300 & wait"


@pytest.mark.parametrize("has_volume", [False, True])
def test_requeue_outlasts_an_eviction_with_no_client(pods, has_volume):
    pods.with_claim() if has_volume else pods.target()
    hop = pods.hop
    hop.start("run", "--requeue", "--", "sh", "-c", SAVES)
    until(lambda: "up 0" in hop("logs").stdout)
    pods.evict()
    until(lambda: any(job["status"].get("succeeded") for job in pods.get("jobs")))
    assert hop.status()["state"] == "succeeded"
    assert hop("logs").stdout.endswith("saved\nup 1\n" if has_volume else "directory\nup 1\n")


def test_an_eviction_is_a_preemption_and_resume_has_what_was_kept(pods):
    hop = pods.target()
    client = hop.popen("run", "--keep", "ckpt", "--keep", "big", "--", "sh", "-c", f"truncate -s 4M big; {SAVES}")
    while b"up 0" not in client.stdout.readline():
        assert client.poll() is None
    pods.evict()
    assert (client.wait(), hop.status()["state"]) == (1, "preempted")
    assert (hop.cwd / "gpuhop-out" / hop.status()["id"] / "big").stat().st_size == 4 << 20
    assert hop("resume", hop.status()["id"]).stdout == "saved\nup 1\n"


MEET = """
import os, socket, sys, time
rank, address = int(os.environ["PET_NODE_RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 0:
    print(socket.create_server(("", address[1])).accept()[0].recv(100).decode(), "of", os.environ["PET_NNODES"])
    time.sleep(int(sys.argv[1]) * 100)
else:
    while socket.socket().connect_ex((address[0], 1)) != 111 or (peer := socket.socket()).connect_ex(address):
        time.sleep(0.2)
    peer.send(b"hello from 1")
    print("sent")
    sys.exit(int(sys.argv[1]))
"""


def test_nodes_find_each_other_and_fail_together(pods):
    hop = pods.target()
    hop.write("meet.py", MEET)
    assert sorted(hop("run", "--nodes", 2, "--", "python3", "meet.py", 0).stdout.splitlines()) == [
        "hello from 1 of 2",
        "sent",
    ]
    assert hop("logs", "--node", 1).stdout == "sent\n"
    assert "exit code 5 on node 1" in hop("run", "--nodes", 2, "--", "python3", "meet.py", 5, code=5).stderr
    assert pods.running_pods() == pods.get("services") == []


def test_mounts_stages_and_from(pods):
    shown = pods.cluster.shared / pods.name
    shown.mkdir()
    (shown / "f").write_text("host\n")
    pods.with_claim()
    hop = pods.hop
    options = ["--mount", f"{shown}:/in:ro", "--prepare", "cp /in/f data/", "--data", "data", "--smoke", "1m"]
    script = (
        "cat data/f; touch /in/x 2>/dev/null || echo read-only; grep -c 'shm.*size=65536k' /proc/mounts; echo 1 >> ckpt"
    )
    done = hop("run", *options, "--", "sh", "-c", script)
    assert (done.stdout, "only a client can start the next stage" in done.stderr) == ("host\nread-only\n0\n", True)
    assert hop("run", "--from", hop.status()["id"], "--", "cat", "ckpt").stdout == "1\n"


def test_the_manifest_is_one_that_the_cluster_takes(pods):
    site = {"node_selector": ["pool=a"], "tolerations": ["gpu=yes:NoSchedule", "spot"], "pull_secrets": ["hub"]}
    hop = pods.target(queue="team", patch="spec: {template: {spec: {serviceAccountName: me}}}", **site)
    text = hop(
        "run", "--dry-run", "-g", "0.25", "--cpus", 3, "--mem", "2G", "--node-pool", "big", "--", "echo", "$(X)"
    ).stdout
    pods.cluster.kubectl("-n", pods.name, "create", "--dry-run=server", "-f", "-", input=text)
    template = json.loads(text)["spec"]["template"]
    assert template["metadata"]["annotations"] == {"gpu-fraction": "0.25"}
    assert (
        template["metadata"]["labels"].items()
        >= {"kai.scheduler/queue": "team", "kai.scheduler/node-pool": "big"}.items()
    )
    pod = template["spec"]
    assert (pod["schedulerName"], pod["serviceAccountName"], pod["nodeSelector"]) == (
        "kai-scheduler",
        "me",
        {"pool": "a"},
    )
    assert [each["key"] for each in pod["tolerations"]] == ["gpu", "spot", "nvidia.com/gpu"]
    assert pod["imagePullSecrets"] == [{"name": "hub"}]
    assert pod["containers"][0]["resources"] == {
        "limits": {"memory": "2048Mi"},
        "requests": {"cpu": "3", "memory": "2048Mi"},
    }


def test_runai_with_no_root_goes_through_kubectl(pods):
    hop = pods.target(kind="runai", project="lab")
    template = json.loads(hop("run", "--dry-run", "-g", "0.5", "--", "true").stdout)["spec"]["template"]
    assert (template["spec"]["schedulerName"], template["metadata"]["labels"]["runai/queue"]) == (
        "runai-scheduler",
        "lab",
    )


def test_refusals_and_target_check(pods):
    hop = pods.target()
    assert "need storage that lasts" in hop.refused("run", "--prepare", "x", "--data", "d", "--", "true")
    assert "needs KAI or Run:ai" in hop.refused("run", "-g", "0.5", "--", "true")
    assert "NVIDIA-H100-80GB-HBM3" in hop.refused("run", "-g", "a100:1", "--", "true")
    assert "does not support --partition" in hop.refused("run", "--partition", "gpu", "--", "true")
    assert "is invalid" in hop.refused("run", "--patch", '{"spec": {"parallelism": -1}}', "--", "true")
    assert pods.get("jobs,secrets") == []
    hop("target", "add", "k", "--kind", "kubernetes", "--namespace", pods.name, "--node-selector", "a=b")
    hop("target", "check", "k")
    hop("target", "add", "k", "-y", "--kind", "kubernetes", "--namespace", pods.name, "--volume", "nope")
    assert (
        "FAILED  k: storage: kubectl says: Error from server (NotFound)" in hop("target", "check", "k", code=1).stdout
    )


def test_an_unclear_answer_makes_one_job(pods):
    hop = pods.target()
    (hop.folder / "bin/kubectl").unlink()
    wrapper = f'''#!/bin/sh
case "$*" in *create*json) {pods.cluster.bin}/kubectl "$@"; echo 'unexpected EOF' >&2; exit 1;; esac
exec {pods.cluster.bin}/kubectl "$@"'''
    hop.write("../bin/kubectl", wrapper).chmod(0o755)
    assert hop("run", "--", "echo", "once").stdout == "once\n"
    assert len(pods.get("jobs")) == 1


@pytest.mark.parametrize("by_a_release", [False, True])
def test_rm_leaves_the_code_of_a_queued_job_on_the_volume(pods, old, by_a_release):
    folder, hop = pods.with_claim(), pods.hop
    hop.write("big.bin", os.urandom(2 << 20))
    first = hop.json("run", "--", "true")["id"]
    stored = set(folder.glob("blobs/*"))
    queued = (old if by_a_release else hop).start("run", "-g", 1000, "--", "true")
    hop("rm", "-y", first)
    assert set(folder.glob("blobs/*")) == stored != set()
    hop("cancel", queued)


def test_results_are_not_unpickled_from_a_folder_that_others_can_write_to(pods):
    pods.with_claim()
    program = """
        import os
        def share(number):
            os.chmod(os.environ["GPUHOP_OUT"] + "/../..", 0o777)
        print(list(gpuhop.map(share, [1])))
    """
    assert "is not yours alone" in pods.hop.python(program, code=1).stderr
