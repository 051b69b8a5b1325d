"""RunPod's fake. Its fixture fails any test that leaves a pod billing."""

import json
import os
import re
import signal
import threading
import time

import pytest

from harness import Terminal, until

pytestmark = pytest.mark.cluster

H100 = "NVIDIA H100 80GB HBM3"
QUICK = {"boot_time": "60s", "api_timeout": "4s"}
EXAMPLE = [
    *("-g", "h100-sxm:8", "--max-cost", 15, "--prepare", "python3 get_data.py", "--data", "data"),
    *("--smoke", "8m", "--smoke-env", "VAL_LOSS_EVERY=0", "--keep", "final_model.*", "--", "python3", "train.py"),
]
TRAIN = """
import os
gpus = os.environ["PET_NPROC_PER_NODE"]
print(open("data/shard").read(), "on", gpus, os.environ.get("VAL_LOSS_EVERY"), os.environ["PIP_BREAK_SYSTEM_PACKAGES"])
open("final_model.pt", "a").write(gpus)
"""


@pytest.fixture
def project(hop):
    hop.write("get_data.py", "open('data/shard', 'w').write('tokens')")
    hop.write("train.py", TRAIN)


def with_volume(runpod, **settings):
    volume = runpod.add_volume("mine", "EU-RO-1", 100)
    return runpod.target(volume=volume.id, **settings), volume


def wait_for_no_bill(runpod):
    until(lambda: runpod.pods and not runpod.billing())


def test_the_example_from_prepare_to_kept_files(runpod, project):
    hop = runpod.target()
    runpod.set_stock(H100, None, 0)
    runpod.set_stock(H100, "OC-AU-1", 16)
    runpod.set_stock(H100, "US-KS-2", 8)
    done = hop("run", "-y", *EXAMPLE)
    assert done.stdout == "tokens on 8 None 1\n"
    assert "tokens on 1 0 1" in done.stderr
    assert [(pod.gpu_count, pod.datacenter) for pod in runpod.pods] == [(n, "US-KS-2") for n in (0, 1, 8)]
    assert all(former.ended <= later.created for former, later in zip(runpod.pods, runpod.pods[1:], strict=False))
    status = hop.status()
    assert hop.lines(f"gpuhop-out/{status['id']}/final_model.pt") == ["8"]
    assert runpod.bill() * 0.9 <= status["cost"] < 15
    assert "$3.50 a month" in hop("target", "check", "there").stdout

    hop.write("train.py", "raise SystemExit('no such key')")
    done = hop("run", "-y", *EXAMPLE, code=1)
    assert "its data was there already" in done.stderr
    assert "no such key" in done.stderr
    assert [pod.gpu_count for pod in runpod.pods[3:]] == [0, 1]
    assert len(runpod.volumes) == 1


def test_the_plan_comes_first_and_nothing_is_rented_unasked(runpod):
    hop = runpod.target()
    runpod.set_price(H100, 3.0)
    plan = hop.refused("run", "-g", "h100-sxm:8", "--max-cost", "$12", "--", "true")
    for words in (
        "8 x H100 SXM",
        "stock:",
        "$24.00 an hour",
        "$12.00 in all",
        "30 minutes",
        "wants $24.00",
        "are lost",
        "Add -y",
    ):
        assert words in plan
    assert "$10.00 in all, by default" in hop("run", "--dry-run", "--", "true").stdout
    assert hop.json("run", "--dry-run", "-g", "h100-sxm:2", "--", "true")["settings"]["idle_stop"] == 1800
    assert "cu128" in hop("run", "--dry-run", "-g", "b200:1", "--", "true").stdout
    assert "rocm" in hop("run", "--dry-run", "-g", "mi300x:1", "--", "true").stdout
    assert "h100-pcie" in hop.refused("run", "-y", "-g", "h100:1", "--", "true")
    assert "over half" in hop.refused("run", "-y", "-g", "h100-sxm:1", "--smoke", "1h", "--max-cost", 4, "--", "true")
    assert "Check RUNPOD_API_KEY" in hop.refused("run", "-y", "--", "true", env={"RUNPOD_API_KEY": "wrong"})
    terminal = Terminal(hop, "run", "--", "true")
    terminal.expect("Go ahead?")
    terminal.type("\n")
    assert terminal.process.wait() == 2
    assert "would go with its pod" in hop.refused("run", "-y", "--prepare", "x", "--data", "/data", "--", "true")
    assert "Fill it with --prepare" in hop.refused("run", "-y", "--data", "data", "--", "true")
    runpod.balance = 1
    assert "hour's credit" in hop.refused("run", "-y", "-g", "h100-sxm:8", "--", "true")
    assert "422" in hop.refused("run", "-y", "--image", "lab/missing", "--", "true")
    assert runpod.pods == list(hop.home.glob("rentals/*")) == []


def test_stock(runpod):
    hop, _ = with_volume(runpod)
    runpod.set_stock(H100, "EU-RO-1", 0)
    assert "It is in stock in US-KS-2" in hop.refused("run", "-y", "-g", "h100-sxm:1", "--", "true")
    client = hop.popen("run", "-y", "-g", "h100-sxm:1", "--wait-for-stock", "5m", "--", "true")
    until(lambda: any(job["reason"] == "waiting for stock" for job in hop.json("ls")))
    runpod.set_stock(H100, "EU-RO-1", 1)
    assert client.wait() == 0
    runpod.target(cloud="community")
    runpod.set_stock(H100, None, 0, claimed=16)
    runpod.set_stock(H100, "OC-AU-1", 1)
    hop("run", "-y", "-g", "h100-sxm:1", "--image", "lab/plain", "--", "true")
    assert (runpod.pods[-1].datacenter, runpod.pods[-1].body["cloud"]) == ("OC-AU-1", "COMMUNITY")


def test_with_the_client_gone_the_pod_ends_itself_and_the_volume_tells(runpod):
    hop, volume = with_volume(runpod)
    runpod.page_size = 1
    runpod.add_foreign_pod("gpuhop-teammate-1")
    script = 'echo $GPUHOP_ATTEMPT >> runs; while [ ! -e /workspace/go ]; do sleep 0.1; done; cat runs; [ -n "$FIX" ]'
    job = hop.start("run", "-y", "--", "sh", "-c", script)
    assert "running now: $" in hop("ls").stdout
    (volume.path / "go").touch()
    wait_for_no_bill(runpod)
    assert runpod.pods[0].ended_by == "delete"
    assert hop("logs").stdout == "0\n"
    assert (hop.status()["state"], hop.status()["cost_per_hour"]) == ("failed", 0)
    hop("fetch", job, "runs", "--to", ".")
    assert hop.lines("runs") == ["0"]
    assert hop("resume", job, "-y", "-e", "FIX=1").stdout == "0\n1\n"
    hop("rm", "-y", job)
    assert [pod.gpu_count for pod in runpod.pods] == [1, 0, 0, 1, 0]
    assert (list(volume.path.glob("gpuhop/jobs/*")), len(runpod.volumes)) == ([], 1)


@pytest.mark.parametrize("way", ["terminate", "graphql", "runpodctl", "stop", None])
def test_each_way_to_end_is_tried_and_any_later_command_ends_the_rest(runpod, way):
    hop = runpod.target(linger="1s")
    runpod.pod_key_may = {way}
    foreign = runpod.add_foreign_pod("gpuhop-teammate-1")
    script = "while [ ! -e /tmp/go ]; do sleep 0.1; done; echo weights > model"
    hop.start("run", "-y", "--keep", "model", "--", "sh", "-c", script)
    (pod,) = runpod.pods
    (pod.root / "tmp/go").touch()
    until(lambda: not runpod.billing() if way else "cannot end itself" in pod.log.text())
    said = hop("target", "ls").stderr
    assert ("ended the leftover pod" in said) == (way in ("stop", None))
    assert (pod.status, foreign.status != "TERMINATED") == ("TERMINATED", True)
    assert hop.status()["state"] == ("lost" if way else "succeeded")
    assert way or hop.json("fetch")["files"] == 1
    assert list(hop.home.glob("rentals/*")) == []


def test_the_machine_keeps_the_cost_limit_with_time_to_save(runpod):
    hop, volume = with_volume(runpod)
    runpod.set_price(H100, 360.0)
    script = "trap 'echo saved > /workspace/ckpt; exit 0' TERM; sleep 300 & wait"
    job = hop.start("run", "-y", "-g", "h100-sxm:1", "--max-cost", 3, "--", "sh", "-c", script)
    wait_for_no_bill(runpod)
    assert runpod.bill() <= 3
    assert (volume.path / "ckpt").read_text() == "saved\n"
    assert (hop.status()["state"], hop.status()["reason"]) == ("timeout", "reached its cost limit of $3.00")
    assert "higher --max-cost" in hop("resume", job, "-y", "--max-cost", 0.5, code=2).stderr


def test_shards_share_the_limit(runpod):
    hop = runpod.target()
    status = hop.json(
        "sweep", "-y", "--jobs", 2, "-g", "h100-sxm:1", "--max-cost", 4, "-p", "n=0..3", "--", "echo", "{n}"
    )
    assert status["tasks"]["succeeded"] == 4
    allowed = [json.loads(pod.body["env"]["GPUHOP_WATCHDOG_CONFIG"])["deadline"] - pod.created for pod in runpod.pods]
    assert (
        3.5 < sum(allowed) * hop.json("run", "--dry-run", "-g", "h100-sxm:1", "--", "true")["cost_per_hour"] / 3600 < 4
    )


def test_a_restarted_container_does_not_run_the_job_again(runpod):
    hop, volume = with_volume(runpod)
    hop.start("run", "-y", "--", "sh", "-c", "echo ran >> /workspace/runs; sleep 300")
    until((volume.path / "runs").exists)
    runpod.restart(runpod.pods[0].id)
    wait_for_no_bill(runpod)
    assert (runpod.pods[0].starts, (volume.path / "runs").read_text()) == (2, "ran\n")
    assert hop.status()["state"] == "lost"


@pytest.mark.parametrize(("options", "words"), [([], "no public address"), (["--image", "lab/no-python"], "Python 3")])
def test_a_pod_that_cannot_be_reached_is_ended(runpod, options, words):
    hop = runpod.target(boot_time="60s" if options else "8s")
    runpod.hosts_without_address = 0 if options else 99
    runpod.pod_key_may = {"delete"}
    assert words in hop.json("run", "-y", *options, "--", "true", code=1)["reason"]


def test_the_next_stage_waits_for_a_client(runpod, project):
    hop, _ = with_volume(runpod)
    done = hop("run", "-d", "-y", "--smoke", "1m", "--", "sh", "-c", "sleep 1; echo ran")
    assert "only a client can start the next stage" in done.stderr
    job = done.stdout.strip()
    until(lambda: f"gpuhop resume {job}" in (hop.status()["reason"] or ""))
    assert (hop.status()["state"], runpod.billing()) == ("queued", [])
    assert hop("resume", job, "-y").stdout == "ran\n"


def test_ctrl_c_while_the_pod_comes_up(runpod):
    hop = runpod.target()
    runpod.boot_delay = 600
    client = hop.popen("run", "-y", "--", "true", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until(lambda: runpod.pods)
    client.send_signal(signal.SIGINT)
    assert (client.wait(), runpod.billing(), hop.status()["state"]) == (1, [], "cancelled")


# A plain job makes these calls, in this order.
STEPS = [
    ("GET", "/v2/network-volumes"),
    ("GET", "/v2/catalog/gpus"),
    ("POST", "/v2/pods"),
    ("GET", "/v2/pods/*"),
    ("GET", "/v2/pods"),
    ("DELETE", "/v2/pods/*"),
]


@pytest.mark.parametrize("kind", [429, 500, 502, "hang", "drop"])
def test_a_fault_at_every_call_neither_doubles_a_pod_nor_leaves_one(runpod, kind):
    hop = runpod.target(**QUICK)
    runpod.list_lag, runpod.pod_key_may = 0.5, set()
    for method, path in STEPS:
        runpod.fault(kind, method, path, after=kind != 429)
    assert hop("run", "-y", "--", "echo", "once").stdout == "once\n"
    assert (len(runpod.pods), runpod.billing()) == (1, [])


def test_an_unclear_create_is_never_repeated(runpod):
    hop = runpod.target(**QUICK)
    runpod.fault(503, "POST", "/v2/pods")
    assert "it is unclear whether" in hop("run", "-y", "--", "true", code=2).stderr
    assert hop.status()["state"] == "lost"
    hop("resume", "-y", hop.status()["id"])
    runpod.list_lag = 6
    runpod.fault(502, "POST", "/v2/pods", after=True)
    assert "it is unclear whether" in hop("run", "-y", "--", "true", code=2).stderr
    until(lambda: "ended the leftover pod" in hop("ls").stderr)
    assert (len(runpod.pods), hop.status()["state"]) == (2, "failed")


@pytest.mark.parametrize("pod_may_end_itself", [False, True])
@pytest.mark.parametrize("step", STEPS[2:], ids=lambda step: "".join(step).replace("/", "-"))
def test_a_client_killed_at_each_step_leaves_no_pod(runpod, step, pod_may_end_itself):
    is_never_served = pod_may_end_itself and step in STEPS[2:4]
    hop = runpod.target(boot_time="8s" if is_never_served else "60s", linger="10s")
    runpod.pod_key_may = {"delete"} if pod_may_end_itself else set()
    is_dead = threading.Event()

    def kill(method, path, phase):
        is_step = method == step[0] and (path.count("/"), path[:8]) == (step[1].count("/"), step[1][:8])
        if is_step and phase == ("before" if method == "DELETE" else "after") and not is_dead.is_set():
            os.kill(client.pid, signal.SIGKILL)
            is_dead.set()

    runpod.on_request = kill
    runpod.fault("drop", "DELETE", "/v2/pods/*")
    client = hop.popen("run", "-y", "--", "true")
    client.wait()
    until(lambda: not runpod.billing() or (time.sleep(0.5) if pod_may_end_itself else not hop("target", "ls")))
    assert len(runpod.pods) == 1
    assert is_dead.is_set()


def test_a_shard_that_ends_while_the_next_waits_for_stock_is_collected(runpod):
    hop = runpod.target()
    runpod.set_stock(H100, None, 0)
    runpod.set_stock(H100, "EU-RO-1", 1)
    options = ["-y", "--jobs", 2, "-g", "h100-sxm:1", "--wait-for-stock", "2m", "-p", "n=0,1"]
    assert hop.json("sweep", *options, "--", "echo", "{n}")["tasks"]["succeeded"] == 2


def test_resume_brings_the_checkpoint_to_a_volume_that_is_new(runpod):
    hop = runpod.target()
    job = hop.json("run", "-y", "--keep", "ckpt", "--", "sh", "-c", "echo step >> ckpt; false", code=1)["id"]
    runpod.add_volume("gpuhop-there", "EU-RO-1", 10)
    hop("resume", "-y", job, code=1)
    assert hop.lines(f"gpuhop-out/{job}/ckpt") == ["step", "step"]


def test_ctrl_c_between_stages_rents_nothing_more(runpod):
    hop, _ = with_volume(runpod)
    runpod.set_stock(H100, "EU-RO-1", 1)
    options = ["-y", "-g", "h100-sxm:8", "--smoke", "1m", "--wait-for-stock", "1h"]
    client = hop.popen("run", *options, "--", "true", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while b"sold out" not in client.stderr.readline():
        assert client.poll() is None
    client.send_signal(signal.SIGINT)
    assert (client.wait(), hop.status()["state"], len(runpod.pods)) == (1, "cancelled", 1)


def test_a_detached_job_is_followed_by_later_commands_and_its_results_are_collected(runpod):
    hop = runpod.target()
    script = "echo up; while [ ! -e /tmp/go ]; do sleep 0.1; done; echo weights > model"
    job = hop.start("run", "-y", "--keep", "model", "--", "sh", "-c", script)
    assert hop.status()["state"] == "running"
    until(lambda: hop("logs").stdout == "up\n")
    # As after a port has been mapped anew.
    (note,) = hop.home.glob("mirrors/jobs/*/submissions/*.pod")
    note.write_text(re.sub(r'"port":\d+', '"port":1', note.read_text()))
    assert hop.status()["state"] == "running"
    (runpod.pods[0].root / "tmp/go").touch()
    hop("wait")
    assert hop.lines(f"gpuhop-out/{job}/model") == ["weights"]


@pytest.mark.parametrize("is_late", [False, True])
def test_ctrl_c_while_runpod_is_slow_to_answer_ends_the_pod_or_says_that_it_may_bill(runpod, is_late):
    hop = runpod.target(api_timeout="10s")
    asked, may_answer = threading.Event(), threading.Event()

    def slow(method, path, phase):
        if (method, path, phase) == ("POST", "/v2/pods", "before"):
            asked.set()
            may_answer.wait(60 if is_late else 2)

    runpod.on_request = slow
    client = hop.popen("run", "-y", "--", "true", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until(asked.is_set)
    client.send_signal(signal.SIGINT)
    said = client.communicate()[1].decode()
    may_answer.set()
    until(lambda: runpod.pods)
    assert (bool(runpod.billing()), "may yet start, and bill" in said) == (is_late, is_late)
    hop("ls")


def test_a_finished_pod_that_is_restarted_with_a_new_host_key_is_ended_by_the_next_command(runpod):
    hop, volume = with_volume(runpod)
    runpod.pod_key_may = set()
    hop.start("run", "-y", "--", "sh", "-c", "while [ ! -e /workspace/go ]; do sleep 0.1; done")
    (pod,) = runpod.pods
    (volume.path / "go").touch()
    until(lambda: "cannot end itself" in pod.log.text())
    runpod.restart(pod.id)
    until(lambda: pod.starts == 2)
    assert "ended the leftover pod" in hop("target", "ls").stderr
    assert (pod.status, hop.status()["state"]) == ("TERMINATED", "succeeded")


def test_a_host_without_an_address_is_given_up_for_another(runpod):
    hop = runpod.target(cloud="community", boot_time="12s")
    runpod.hosts_without_address = 1
    done = hop("run", "-y", "--image", "lab/non-root", "--", "id", "-u")
    assert (done.stdout, "some hosts have no public address" in done.stderr, len(runpod.pods)) == ("0\n", True, 2)
    assert hop.status()["cost"] >= 0.9 * runpod.bill()


def test_the_default_image_can_download_models_and_keeps_its_ports_free(runpod):
    program = "import os, hf_transfer; print(os.environ['HF_HUB_ENABLE_HF_TRANSFER'], os.path.exists('/run/nginx.pid'))"
    assert runpod.target()("run", "-y", "--", "python3", "-c", program).stdout == "1 False\n"


def test_waiting_for_stock_outlasts_every_wording_and_a_forbidden_datacenter(runpod):
    hop = runpod.target()
    runpod.set_stock(H100, None, 0, claimed=16)
    runpod.set_stock(H100, "OC-AU-1", 0, claimed=1)
    runpod.set_stock(H100, "US-KS-2", 0)
    runpod.forbidden_places = {"OC-AU-1"}
    client = hop.popen("run", "-y", "-g", "h100-sxm:1", "--wait-for-stock", "5m", "--", "true")
    until(lambda: runpod.refusals >= 3 or client.poll() is not None)
    runpod.set_stock(H100, "EU-RO-1", 1)
    assert client.wait() == 0


def test_a_new_volume_is_standard_and_where_the_image_can_run(runpod):
    hop = runpod.target(volume_size="10G")
    runpod.catalog.cuda["EU-RO-1"] = "12.4"
    assert "EU-RO-1" not in str([node["name"] for node in hop.json("gpus")[0]["nodes"] if "H100" in str(node)])
    hop("run", "-y", "--", "true")
    assert [(volume.datacenter, volume.type) for volume in runpod.volumes] == [("US-KS-2", "STANDARD")]


def test_a_stopped_pod_does_not_count_as_billing(runpod):
    runpod.act(runpod.add_foreign_pod("old"), "stop", "account")
    assert "0 pods billing" in runpod.target()("target", "check", "there").stdout
