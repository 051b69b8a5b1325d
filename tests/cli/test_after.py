import pytest

from harness import until

pytestmark = pytest.mark.runner

WHEN_LET_GO = ["sh", "-c", 'until [ -e "$GO" ]; do sleep 0.05; done; echo model > $GPUHOP_OUT/ckpt; . "$GO"']


@pytest.fixture
def go(hop):
    """Return a function that ends the first job with an exit code."""
    hop.env["GO"] = str(hop.folder / "go")

    def let_go(code):
        (hop.folder / "go.draft").write_text(f"exit {code}")
        (hop.folder / "go.draft").replace(hop.folder / "go")

    return let_go


def test_a_job_waits_without_a_gpu_and_gets_the_outputs_when_it_starts(hop, go):
    hop.gpus(2)
    train = hop.start("run", "--name", "train", "--", *WHEN_LET_GO)
    show = ["sh", "-c", "cat $GPUHOP_OUT/ckpt"]
    assert "add --after" in hop.refused("run", "--from", "train", "--", *show)
    evaluate = hop.start("run", "--after", "train", "--from", "train", "--", *show)
    assert hop.status()["reason"] == f"waiting for job {train} (train) to succeed"
    assert train in hop.json("why")["summary"]
    assert hop("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    go(0)
    assert (hop.json("wait", evaluate)["state"], hop("logs", evaluate).stdout) == ("succeeded", "model\n")


def test_a_failure_cancels_the_chain_and_resume_starts_it_later(hop, go):
    first = hop.start("run", "--name", "first", "--", *WHEN_LET_GO)
    other = hop.json("run", "--", "true")["id"]
    second = hop.start("sweep", "--after", first, "--after", other, "-p", "n=1", "--", "touch", "ran{n}")
    third = hop.start("run", "--after", second, "--", "touch", "ran2")
    go(1)
    for job in (second, third):
        status = hop.json("wait", job, code=1)
        assert (status["state"], f"job {first} (first), which failed" in status["reason"]) == ("cancelled", True)
    assert first in hop.json("why", third)["summary"]
    assert f"gpuhop resume -d {first}" in hop("resume", second, code=2).stderr
    assert list(hop.cwd.glob("ran*")) == []
    (hop.folder / "go").unlink()
    for job in (first, second, third):
        assert not hop.json("resume", "-d", job)["exit_code"]
    go(0)
    assert hop.json("wait", third)["state"] == "succeeded"
    assert len(list(hop.cwd.glob("ran*"))) == 2


def test_after_a_job_that_has_failed_only_force_starts_it(hop):
    hop("run", "--name", "bad", "--", "false", code=1)
    status = hop.json("run", "--after", "bad", "--", "true", code=1)
    assert status["state"] == "cancelled"
    hop("rm", "-y", "bad")
    assert "(bad), which has been removed" in hop("resume", status["id"], code=2).stderr
    assert hop.json("resume", status["id"], "--force")["state"] == "succeeded"
    assert "--after: there is no job 'nope'" in hop.refused("run", "--after", "nope", "--", "true")


def test_a_stage_waits_too_and_a_lost_job_is_a_failure(hop, go):
    first = hop.start("run", "--", *WHEN_LET_GO)
    second = hop.start("run", "--after", first, "--prepare", "touch prepared", "--", "true")
    hop.kill_runner(first)
    until(lambda: hop.status(second)["state"] == "cancelled")
    assert (hop.status(second)["reason"].endswith("which is lost"), (hop.cwd / "prepared").exists()) == (True, False)


def test_python_takes_jobs(hop):
    hop.python("""
        first = gpuhop.run(["sh", "-c", "sleep 0.5; echo x > $GPUHOP_OUT/f"])
        gpuhop.run(["sh", "-c", "cat $GPUHOP_OUT/f"], after=[first], from_=first).wait(check=True)
    """)


def test_what_the_awaited_job_rewrote_replaces_an_unchanged_file_of_the_project(hop, go):
    for name in ("model", "edited"):
        hop.write(name, "old\n")
    rewrite = 'until [ -e "$GO" ]; do sleep 0.05; done; echo new | tee model edited'
    train = hop.start("run", "--snapshot", "--", "sh", "-c", rewrite)
    hop.write("edited", "mine\n")
    show = ["--from", train, "--", "cat", "model", "edited"]
    waiting = hop.start("run", "--after", train, *show)
    go(0)
    hop("wait", waiting)
    assert hop("logs", waiting).stdout == hop("run", "--after", train, *show).stdout == "new\nmine\n"
    plain = hop("run", *show)
    assert (plain.stdout, "rewrote model, and this job gets your older copy" in plain.stderr) == ("old\nmine\n", True)
