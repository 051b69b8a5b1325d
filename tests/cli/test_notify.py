import email
import email.policy
import subprocess
from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.runner

OOM = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'; exit 1"


def files_with_the_address(hop):
    return subprocess.run(["grep", "-rl", "t0ps3cret", hop.home], capture_output=True, text=True).stdout.split()


def test_the_runner_posts_the_status_and_the_cause(hop, hook):
    url = hook.url.replace("//", "//me:p%40ss@")
    plan = hop("run", "--dry-run", "--json", "--notify", url, "--", "true")
    assert "t0ps3cret" not in plan.stdout + plan.stderr
    job = hop.start("run", "--name", "<!channel> é", "--notify", url, "--", "sh", "-c", f"env; {OOM}")
    (post,) = until(lambda: hook.posts)
    status, why = hop.json("wait", job, code=1), hop.json("why")
    assert {name: post[name] for name in status} == status
    assert post["text"].startswith("&lt;!channel&gt; é failed after")
    assert all(words in post["text"] for words in ("0 of 1 succeeded, 1 failed", why["summary"], "[cuda-oom]"))
    assert (len(hook.posts), hook.headers["Authorization"], files_with_the_address(hop)) == (
        1,
        "Basic bWU6cEBzcw==",
        [],
    )


def test_resume_needs_the_address_again(hop, hook):
    job = hop.json(
        "run", "--notify", hook.url, "--on-end", "echo $GPUHOP_STATE >>ends", "--", "test", "-e", "ok", code=1
    )
    assert "give --notify again" in hop("resume", job["id"], code=1).stderr
    hop.write("ok", "")
    hop("resume", job["id"], "--notify", hook.url)
    assert [post["state"] for post in hook.posts] == ["failed", "succeeded"]
    assert hop.lines("ends") == ["failed", "failed", "succeeded"]


def test_a_secret_in_the_cause_is_masked_or_left_out_by_a_client_that_lacks_it(hop, hook):
    options = ["--secret", "KEY", "--notify", hook.url, "--", "python3", "-c"]
    options.append("import os; raise ValueError(os.environ['KEY'])")
    hop("run", *options, code=1, env={"KEY": "hunter2hunter2"})
    assert "ValueError: ***" in hook.posts[0]["text"]
    hook.answers = [403]
    job = hop.start("run", *options, env={"KEY": "hunter2hunter2"})
    until(lambda: not hook.answers)
    hop("wait", job, code=1)
    assert (hook.posts[1]["cause"], "hunter2" in str(hook.posts)) == ("python-exception", False)


@pytest.mark.parametrize(
    ("answers", "arrived", "words"), [([None], 1, "may not have arrived"), ([404, 404], 0, "was not sent")]
)
def test_a_message_that_may_have_arrived_or_is_refused_is_not_sent_again(hop, hook, answers, arrived, words):
    hook.answers = list(answers)
    hop("run", "--notify", hook.url, "--", "true")
    assert f"its notification {words}" in hop("status").stdout
    assert (len(hook.posts), hook.answers, files_with_the_address(hop)) == (arrived, [], [])


def test_on_end_can_wait_for_its_job_and_holds_up_no_timeout(hop):
    hop.python("""
        import pathlib
        ending = "gpuhop wait $GPUHOP_JOB && touch waited; until [ -e go ]; do sleep 0.05; done"
        job = gpuhop.run(["true"], on_end=ending)
        while not pathlib.Path("waited").exists():
            try:
                job.wait(timeout=0.2)
                raise SystemExit("the wait ended before --on-end did")
            except TimeoutError:
                pass
        pathlib.Path("go").touch()
        job.wait(check=True)
    """)


@pytest.mark.slow
def test_a_failure_to_send_is_retried_and_recorded_and_the_next_client_sends(hop, hook):
    hook.answers = [500, 302, 503, 500]
    done = hop("run", "--notify", hook.url, "--", "true")
    assert (hook.answers, hook.posts, "t0ps3cret" in done.stderr) == ([], [], False)
    assert "its notification was not sent" in done.stderr
    (private,) = files_with_the_address(hop)
    assert Path(private).stat().st_mode & 0o777 == 0o600
    assert hop.status()["state"] == "succeeded"
    hop("ls")
    assert (len(hook.posts), files_with_the_address(hop)) == (1, [])


def test_when_the_runner_is_killed_one_client_acts(hop, hook):
    job = hop.start(
        "run", "--notify", hook.url, "--on-end", "echo $GPUHOP_JOB $GPUHOP_STATE >>ends", "--", "sleep", 300
    )
    hop.kill_runner(job)
    for client in [hop.popen("ls") for _ in range(3)]:
        client.communicate()
    assert ([post["state"] for post in hook.posts], hop.lines("ends")) == (["lost"], [f"{job} lost"])


def test_a_cancel_and_a_failed_stage_are_ends(hop, hook):
    hop("cancel", hop.start("run", "--notify", hook.url, "--", "sleep", 300))
    hop("run", "--notify", hook.url, "--prepare", OOM, "--", "true", code=1)
    assert [(post["state"], post["cause"]) for post in hook.posts] == [
        ("cancelled", "cancelled"),
        ("failed", "cuda-oom"),
    ]


def test_on_end_runs_in_the_working_folder_and_changes_no_state(hop):
    done = hop(
        "run", "--snapshot", "--keep", "seen", "--on-end", "cp made seen; echo oops; exit 4", "--", "touch", "made"
    )
    assert "--on-end: it failed with exit code 4: oops" in done.stderr
    assert (hop.cwd / "gpuhop-out" / hop.status()["id"] / "seen").exists()
    assert "oops" in hop("status").stdout


@pytest.mark.parametrize("program", ["mail", "sendmail"])
def test_mail(hop, program):
    fake = hop.folder / "bin" / program
    fake.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {hop.cwd}/arguments; cat > {hop.cwd}/letter')
    fake.chmod(0o755)
    name = "~!$(touch x) é"
    hop("run", "--name", name, "--notify", "mailto:me@localhost", "--", "true")
    subject = f"gpuhop: {name} succeeded (job {hop.status()['id']})"
    letter = email.message_from_bytes((hop.cwd / "letter").read_bytes(), policy=email.policy.default)
    if program == "mail":
        assert (hop.lines("arguments"), hop.lines("letter")[0][:2]) == (["-s", subject, "me@localhost"], " ~")
    else:
        assert (letter["Subject"], letter["To"], "1 of 1" in letter.get_content()) == (subject, "me@localhost", True)


@pytest.mark.parametrize(
    "address",
    [
        "t0ps3cret",
        "mailto:-t0ps3cret",
        "mailto:a@b\nBcc: t0ps3cret",
        "ftp://t0ps3cret",
        "http://localhost:99999/t0ps3cret",
    ],
)
def test_a_bad_address_is_refused_and_not_repeated(hop, address):
    error = hop.refused("run", "--notify", address, "--", "true")
    assert ("mailto:NAME@DOMAIN" in error, "t0ps3cret" in error) == (True, False)
