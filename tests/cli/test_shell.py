"""`shell` and `forward` on this machine. `clusters/test_entering.py` has the other targets."""

import os
import socket
import subprocess

import pytest

from attaching import SERVER, Shell, forwarding, get
from harness import Terminal, is_alive, until

pytestmark = [pytest.mark.runner, pytest.mark.slow]


def test_a_real_terminal_whose_leaving_ends_the_job(hop):
    hop.gpus(2)
    hop.env["TERM"] = "no-such-terminal"
    (hop.folder / ".bashrc").write_text("alias mine='echo aliased'; export CUDA_VISIBLE_DEVICES=9 PS1=other\n")
    shell = Shell(hop, "-g", 2, "--setup", "export A=set")
    assert shell.ask("echo $CUDA_VISIBLE_DEVICES $A ${TERM%%-*} $PWD") == f"0,1 set xterm {hop.cwd}"
    assert (shell.ask("stty size"), shell.ask("mine")) == ("30 120", "aliased")
    shell.resize(40, 100)
    until(lambda: shell.ask("stty size") == "40 100")
    shell.type("python3 -c 'import time; print(6 * 7 * 101); time.sleep(300)'\n")
    shell.expect("4242")
    shell.type("\x03")
    shell.expect("KeyboardInterrupt")
    assert [(job["name"], job["state"]) for job in hop.json("ls")] == [("shell", "running")]
    left_behind = shell.ask("nohup sleep 300 >/dev/null 2>&1 & echo $!")
    shell.type("false\n")
    assert shell.leave() == 1
    assert (hop.status()["state"], is_alive(left_behind)) == ("succeeded", False)
    assert "cannot attach" in hop("shell", shell.job, code=2).stderr


def test_a_shell_that_is_cut_off_goes_on_and_is_entered_again(hop):
    first = Shell(hop)
    first.type("KEPT=yes; echo $((6 * 7 * 101))\n")
    first.expect("4242")
    first.hang_up()
    first.process.wait()
    again = Shell(hop, first.job)
    assert again.ask("echo $KEPT") == "yes"
    assert "4242" in again.screen
    other = Shell(hop, first.job)
    assert other.ask("echo $KEPT") == ""
    assert again.leave() == 0
    assert ("goes on" in again.screen, hop.status()["state"]) == (True, "running")
    hop("cancel", first.job)
    assert other.finish() != 0
    assert "was cancelled" in other.screen


def test_a_time_limit_ends_a_shell(hop):
    shell = Terminal(hop, "shell", "-t", "3s")
    shell.expect("time limit of 3s")
    assert (shell.finish(), hop.status()["state"]) == (1, "timeout")


def test_a_command_in_any_job_has_its_streams_gpus_and_exit_code(hop):
    hop.gpus(2)
    hop.start("run", "--", "sleep", 300)
    job = hop.start("run", "--secret", "S", "--", "sleep", 300, env={"S": "hush"})
    script = 'printf "%s|" $CUDA_VISIBLE_DEVICES $S "$@"; cat; echo bad >&2; exit 7'
    data = os.urandom(5 << 20)
    done = hop("shell", job, "--", "sh", "-c", script, "_", "a  b", b"\xff", "--", input=data, text=False, code=7)
    assert (done.stdout, done.stderr) == (b"1|hush|a  b|\xff|--|" + data, b"bad\n")
    assert "cannot run" in hop("shell", job, "--", "no-such-program", code=127).stderr
    assert hop("shell", job, input="echo $GPUHOP_JOB").stdout == f"{job}\n"
    assert hop.status(job)["state"] == "running"
    assert "is for jobs of `gpuhop shell`" in hop.refused("shell", job, "--sync")
    assert "has no node 1" in hop.refused("shell", job, "--node", 1)
    assert "is for a new job" in hop.refused("shell", job, "-g", 1)
    assert "is not [LOCAL:]PORT" in hop.refused("forward", job, "70000")


def test_the_command_of_a_new_shell_decides_its_job(hop):
    assert hop("shell", "--", "sh", "-c", "echo hi; exit 3", code=3).stdout == "hi\n"
    assert (hop.status()["state"], hop.status()["exit_code"]) == ("failed", 3)


def test_a_new_shells_command_ends_its_job_even_with_nobody_there(hop):
    piped = hop.popen("shell", "--", "yes")
    piped.stdout.read(2)
    piped.stdout.close()
    assert hop.json("wait", code=None)["state"] == "failed"
    shell = Terminal(
        hop, "shell", "--", "sh", "-c", "echo $((6*7*101)); until [ -e go ]; do sleep 0.1; done; echo late; exit 7"
    )
    shell.expect("4242")
    shell.process.kill()
    shell.process.wait()
    hop.write("go", "")
    assert hop.json("wait", code=7)["state"] == "failed"
    assert "late" in hop("logs").stdout
    closed = subprocess.run(f"{hop.command} shell -- cat <&- >&-", shell=True, env=hop.env, cwd=hop.cwd)
    assert closed.returncode == 0


def test_sync_sends_todays_code_and_edits_come_home(hop):
    for name in ("same", "mine", "theirs", "both", "gone"):
        hop.write(name, "old\n")
    job = hop.start("shell", "--snapshot")
    hop("shell", job, "--", "sh", "-c", "echo there | tee theirs both made sub")
    for name in ("mine", "both", "sub/new"):
        hop.write(name, "new\n")
    (hop.cwd / "gone").unlink()
    done = hop("shell", job, "--sync", "--", "sh", "-c", "grep -r . | sort")
    lines = [
        "both.edited-1:there",
        "both:new",
        "made:there",
        "mine:new",
        "same:old",
        "sub.edited-1:there",
        "sub/new:new",
        "theirs:there",
    ]
    assert sorted(done.stdout.split()) == lines
    assert "both.edited-1" in done.stderr
    hop("cancel", job)
    assert sorted(os.listdir(hop.cwd / "gpuhop-out" / job)) == ["both.edited-1", "made", "sub.edited-1", "theirs"]
    assert hop.lines("theirs") == ["old"]


def test_typing_keeps_a_shell_from_being_idle(hop):
    hop.gpus(1)
    job = hop.start("shell", "--idle-stop", "4s")
    hop("shell", job, "--", "sh", "-c", "for i in $(seq 30); do echo; sleep 0.2; done")
    assert "it was idle" in hop.json("wait", code=1)["reason"]


def test_forward_takes_a_free_port_and_a_stalled_reader_holds_up_no_other(hop):
    hop.write("server.py", SERVER.replace("HTTPServer", "ThreadingHTTPServer"))
    job = hop.start("run", "--", "python3", "server.py", "a")
    port = int(until(lambda: hop("logs").stdout))
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        forwarding(hop, job, f"{taken.getsockname()[1]}:{port}") as (url, process),
    ):
        local = int(url.rpartition(":")[2])
        assert local not in (taken.getsockname()[1], port)
        listening = subprocess.run(["ss", "-Hltn", f"sport = {local}"], capture_output=True, text=True).stdout
        assert [line.split()[3] for line in listening.splitlines()] == [f"127.0.0.1:{local}"]
        with socket.create_connection(("127.0.0.1", local)) as stalled:
            stalled.sendall(b"GET /50000000 HTTP/1.0\r\n\r\n")
            assert stalled.recv(4) == b"HTTP"
            assert get(f"{url}/3000000") == "a" * 3000000
        hop("cancel", job)
        assert process.wait() == 0


def test_a_service_that_is_missing_is_said_and_the_job_goes_on(hop):
    hop.env["PATH"] = f"{hop.folder}/bin:/usr/bin:/bin"
    script = "until [ -e go ]; do sleep 0.1; done; echo done"
    process = hop.popen("run", "--tensorboard", "runs", "--", "sh", "-c", script, text=True)
    assert any("--setup 'pip install tensorboard'" in line for line in process.stderr)
    hop.write("go", "")
    assert (process.stdout.read(), process.wait()) == ("done\n", 0)
