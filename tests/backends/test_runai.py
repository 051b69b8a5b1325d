"""Both generations of the `runai` fake, whose jobs run in real pods."""

import json
from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.cluster
both = pytest.mark.parametrize("generation", [1, 2])


@both
def test_resources_and_mounts(pods, generation):
    runai, hop = pods.runai(generation, node_pools=["old"]), pods.hop
    runai.new_portion_flag = runai.list_says_status = True
    claim, folder = pods.cluster.claim(pods.name, "scratch"), pods.cluster.shared / f"{pods.name}-data"
    folder.mkdir()
    options = ["-g", "0.5", "--cpus", 2, "--mem", "1G", "--node-pool", "a", "--node-pool", "b", "--workdir", "/data"]
    hop("run", *options, "--mount", f"{folder}:/data", "--mount", "scratch:/s", "--", "touch", "here", "/s/there")
    assert (folder / "here").exists() and (claim / "there").exists()
    (pod,) = pods.get("pods")
    assert pod["metadata"]["annotations"]["gpu-fraction"] == "0.5"
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "2", "memory": "1074M"}
    submit = " ".join(next(call for call in runai.calls() if "--command" in call))
    assert ("--node-pools a,b" if generation == 1 else "--node-pools a --node-pools b") in submit
    assert f"generation {generation}" in hop("target", "check", "there").stdout


@both
def test_an_expired_login_says_so_and_is_never_lost(pods, generation):
    runai, hop = pods.runai(generation), pods.hop
    job = hop.start("run", "-g", 1000, "--", "true")
    assert hop.status()["state"] == "queued"
    runai.expire_login()
    assert (hop.status()["state"], "`runai login`" in hop.status()["reason"]) == ("unknown", True)
    assert "`runai login`" in hop.refused("run", "--", "true")
    assert "`runai login`" in hop("cancel", job, code=2).stderr
    runai.log_in()
    assert hop.json("cancel", job)["state"] == "cancelled"
    assert pods.get("jobs") == []


@pytest.mark.parametrize(("generation", "requeue"), [(1, True), (2, False)])
def test_a_preempted_job_runs_again_only_if_asked(pods, generation, requeue):
    runai, hop = pods.runai(generation), pods.hop
    script = "echo run >> runs; cat runs; [ $GPUHOP_ATTEMPT = 1 ] || sleep 300"
    hop.start("run", *["--requeue"] * requeue, "--", "sh", "-c", script)
    until(lambda: hop("logs").stdout)
    runai.preempt(hop.status()["native_id"])
    until(lambda: any(pod["status"]["phase"] == "Succeeded" for pod in pods.get("pods")))
    assert hop.json("wait", code=None)["state"] == ("succeeded" if requeue else "preempted")
    assert hop("logs").stdout == "run\n" * (1 + requeue)


def test_a_failed_job_that_the_site_makes_again_does_not_run_again(pods):
    runai, hop = pods.runai(2), pods.hop
    runai.recreate_failed = True
    hop.start("run", "--", "sh", "-c", "while [ ! -e ../go ]; do sleep 0.1; done; exit 3")
    (Path(hop.status()["folder"]) / "go").touch()
    until(lambda: any(pod["status"]["phase"] == "Succeeded" for pod in pods.get("pods")))
    assert [(task["exit_code"], task["attempts"]) for task in hop.tasks()] == [(3, 1)]


@both
def test_an_unclear_answer_makes_one_workload_or_none(pods, generation):
    runai, hop = pods.runai(generation), pods.hop
    runai.fail_next("submit", after=False)
    assert "it is unclear whether" in hop("run", "--", "echo", "once", code=2).stderr
    assert hop.status()["state"] == "lost"
    runai.fail_next("submit", after=True)
    assert hop("resume", hop.status()["id"]).stdout == "once\n"
    assert len(pods.get("jobs")) == 1


@both
def test_an_image_that_cannot_run_the_job(pods, generation):
    pods.runai(generation)
    hop = pods.hop
    assert "no Python" in hop.json("run", "--image", pods.cluster.image_without_python, "--", "true", code=1)["reason"]
    assert "node pool chooses" in hop.refused("run", "-g", "a100:1", "--", "true")


def test_behind_an_ssh_login_as_its_user(pods, site):
    cluster = site.cluster
    runai = pods.cluster.runai(2, cluster.bin("login"), "lab", namespace=pods.name, user=cluster.user("login"))
    folder = pods.cluster.shared / pods.name
    folder.mkdir()
    folder.chmod(0o777)
    try:
        hop = site.add("there", "login", kind="runai", project="lab", root=f"{folder}/r", image=pods.cluster.image)
        assert hop("run", "--", "id", "-u").stdout == f"{(folder / 'r').stat().st_uid}\n" != "0\n"
    finally:
        runai.path.unlink()


@pytest.mark.parametrize("text", ["invalid character '<' looking for beginning of value", "missing response body"])
def test_a_workload_is_looked_for_whatever_the_error_says(pods, text):
    runai, hop = pods.runai(2), pods.hop
    runai.failure_text = text
    runai.fail_next("submit", after=True)
    assert hop("run", "--", "echo", "once").stdout == "once\n"
    assert len(pods.get("jobs")) == 1


def test_a_workspace_does_not_restart_and_is_deleted_when_its_shell_ends(pods):
    pods.runai(2)
    hop = pods.hop
    job = hop.start("shell")
    (pod,) = until(lambda: pods.get("pods"))
    assert pod["spec"]["restartPolicy"] == "Never"
    hop("cancel", job)
    hop("shell", "--", "true")
    assert (hop.status()["state"], pods.get("jobs")) == ("succeeded", [])


def test_the_newest_of_many_events_says_why_a_job_waits(pods):
    pods.runai(2)
    pods.hop.start("run", "-g", 1000, "--", "true")
    (pod,) = until(lambda: pods.get("pods"))
    about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
    event = {"apiVersion": "v1", "kind": "Event", "involvedObject": about, "reason": "Unschedulable"}
    events = [{**event, "metadata": {"name": f"z{n:02}"}, "message": f"event number {n}"} for n in range(60)]
    manifest = pods.hop.write("events.json", json.dumps({"apiVersion": "v1", "kind": "List", "items": events}))
    pods.cluster.kubectl("-n", pods.name, "create", "-f", manifest)
    assert "event number 59" in pods.hop.status()["reason"]
