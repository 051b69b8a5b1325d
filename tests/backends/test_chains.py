"""`--after`, `--notify` and `--on-end` on the real servers, and on the clouds' fakes."""

import os
import signal
from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.cluster


@pytest.fixture
def slurm(site):
    return site.add("s", "login")


def held(hop, *arguments):
    return hop.json(arguments[0], "-d", "--sbatch=--hold", *arguments[1:])


@pytest.mark.parametrize("host", ["login", "gpubox"])
def test_a_chain_of_three_finishes_and_posts_after_the_client_is_killed(site, hook, host):
    hop, go = site.add("there", host), site.shared / "go"
    shards = ["--jobs", 2] if host == "login" else ["--slots", 2]
    train = f"until [ -e {go} ]; do sleep 0.1; done; echo {{n}} > model{{n}}"
    hop.start("sweep", "--name", "train", *shards, "-p", "n=1,2", "--", "sh", "-c", train)
    hop.start("run", "--name", "eval", "--after", "train", "--from", "train", "--", "sh", "-c", "cat model* > scores")
    ending = ["--notify", hook.url, "--on-end", f"cp plot {site.shared}/$GPUHOP_STATE"]
    client = hop.popen(
        "run", "--name", "plot", "--after", "eval", "--from", "eval", *ending, "--", "cp", "scores", "plot"
    )
    until(lambda: (hop.status()["name"], hop.status()["reason"][:15]) == ("plot", "waiting for job"))
    if host == "login":
        assert site.slurm_jobs(hop.status()["id"], "PENDING")
    os.kill(client.pid, signal.SIGKILL)
    client.communicate()
    site.drop_connections()
    go.touch()
    assert until(lambda: (site.shared / "succeeded").exists() and (site.shared / "succeeded").read_text()) == "1\n2\n"
    status = hop.json("wait")
    assert [{name: post[name] for name in status} for post in hook.posts] == [status]


def test_a_failure_cancels_the_chain_and_a_client_announces_what_never_started(site, slurm, hook):
    slurm.write("job.sbatch", '#!/bin/sh\n#SBATCH -a 0-1\n[ "$FIX" -o $SLURM_ARRAY_TASK_ID = 0 ]')
    first = held(slurm, "sbatch", "job.sbatch")
    second = slurm.start("run", "--after", first["id"], "--", "true")
    third = slurm.start("run", "--after", second, "--notify", hook.url, "--", "true")
    site.cluster.slurm("scontrol", "release", first["native_id"])
    until(lambda: not site.slurm_jobs(third, "PENDING"))
    assert hook.posts == []
    late = slurm.json("run", "--after", first["id"], "--", "true", code=1)
    for status in (slurm.status(third), slurm.status(second), late):
        assert (status["state"], f"job {first['id']} (job), which failed" in status["reason"]) == ("cancelled", True)
    assert [post["state"] for post in hook.posts] == ["cancelled"]
    again = slurm.json("resume", "-d", first["id"], "-e", "FIX=1")
    assert [slurm.json("resume", "-d", job)["state"] for job in (second, third)] == ["queued", "queued"]
    site.cluster.slurm("scontrol", "release", again["native_id"])
    assert slurm.json("wait", third)["state"] == "succeeded"


def test_a_requeue_is_no_end_and_shards_send_once(site, slurm, hook):
    command = ["sh", "-c", '[ {n} = 0 -o "$SLURM_RESTART_COUNT" ] || sleep 300']
    options = ["--jobs", 2, "--requeue", "-t", "4s", "--grace", 1, "--notify", hook.url, "-p", "n=0,1"]
    first = slurm.start("sweep", *options, "--", *command)
    assert slurm.json("run", "--after", first, "--", "true")["state"] == "succeeded"
    assert [(post["state"], post["tasks"]["succeeded"]) for post in hook.posts] == [("succeeded", 2)]


def test_where_nodes_have_no_network_the_next_client_sends(awkward_site, hook):
    hop = awkward_site.add("s", "login")
    job = hop.json("run", "-d", "-t", "5m", "--notify", hook.url, "--", "true")
    until(lambda: awkward_site.slurm_jobs(job["id"], "COMPLETED"))
    assert (hook.posts, Path(job["folder"], "submissions/notify").stat().st_mode & 0o777) == ([], 0o600)
    assert (hop.status()["state"], len(hook.posts)) == ("succeeded", 1)
    assert not Path(job["folder"], "submissions/notify").exists()


def test_without_a_mail_program_slurm_mails(site, slurm):
    site.drop_in("login", "mail", "#!/bin/sh\nexit 1")
    job = slurm.json("run", "--notify", "mailto:me@localhost", "--", "true")
    assert (
        "MailUser=me@localhost MailType=END,FAIL"
        in site.cluster.slurm("scontrol", "show", "job", job["native_id"]).stdout
    )


def test_waiting_across_targets_is_refused(site, slurm):
    job = held(slurm, "run", "--", "true")["id"]
    assert f"gpuhop wait {job} &&" in slurm.refused("run", "--on", "local", "--after", job, "--", "true")


@pytest.mark.parametrize("service", ["pods", "runpod", "modal"])
def test_a_pod_announces_its_own_end_and_does_not_wait(request, hop, hook, service):
    fixture = request.getfixturevalue(service)
    if service != "modal":
        fixture.target()
    hop.write("job.sbatch", "#!/bin/sh\n#SBATCH -G 1 -t 5 -o /tmp/far/%x.out\necho ${GPUHOP_NOTIFY-hidden}; sleep 2")
    ending = ["--notify", hook.url, "--on-end", "echo $GPUHOP_STATE > end", "--keep", "end"]
    job = hop.start("sbatch", "-y", *ending, "job.sbatch")
    assert "--after cannot wait" in hop.refused("run", "-y", "--after", job, "--", "true")
    status = hop.json("wait", job)
    assert hop.lines(f"gpuhop-out/{job}/end") + hop.lines(f"gpuhop-out/{job}/tmp/far/job.sbatch.out") == [
        "succeeded",
        "hidden",
    ]
    (post,) = hook.posts
    assert (post["state"], post["cost"] is None) == ("succeeded", status["cost"] is None)
    assert not Path(status["folder"], "submissions/notify").exists()
