import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from harness import Terminal, is_alive, until

pytestmark = pytest.mark.runner

HOLD = "touch started; until [ -e go ]; do sleep 0.02; done"


def test_output_passes_through_unchanged(hop):
    done = hop("run", "--", "bash", "-c", r"printf '10%%\r99%%\r\xff\xfe'; printf ' err\n' >&2; printf end", text=False)
    assert done.stdout == b"10%\r99%\r\xff\xfe err\nend"
    assert hop("logs", text=False).stdout == done.stdout


def test_writing_to_dev_stderr_erases_nothing(hop):
    script = "echo a; echo b > /dev/stderr; sleep 1.5; echo c > /dev/stdout; seq 100000"
    assert hop("run", "--", "bash", "-c", script).stdout.split() == ["a", "b", "c", *map(str, range(1, 100001))]


def test_output_arrives_while_the_job_runs(hop):
    script = "import os, time\nprint('first', end='')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    client = hop.popen("run", "--", "python", "-c", script)
    assert client.stdout.read(5) == b"first"
    hop.write("go", "")
    assert client.wait() == 0


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_arguments_and_values_arrive_byte_for_byte(hop, locale):
    words = [b"a  b", b"", b"$HOME", b"'\"\\", b"x\ny", b"{x}", "é✓".encode(), b"\xff", b"--json"]
    folder = hop.cwd / "döner kebab"
    folder.mkdir()
    script = 'printf "%s|" "$V" "${PWD##*/}" "$@"'
    env = {"LC_ALL": locale}
    done = hop(
        "run", "-e", b"V=\xfe=\xc3\xa9", "--", "bash", "-c", script, "_", *words, text=False, env=env, cwd=folder
    )
    assert done.stdout == b"|".join([b"\xfe=\xc3\xa9", "döner kebab".encode(), *words, b""])


@pytest.mark.parametrize(("script", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_exit_code_is_the_jobs(hop, script, code):
    status = hop.json("run", "--", "bash", "-c", f"echo noise; {script}", code=code)
    assert (status["state"], status["exit_code"]) == ("failed" if code else "succeeded", code)
    assert status["tasks"] == {
        "total": 1,
        "succeeded": int(not code),
        "failed": int(bool(code)),
        "running": 0,
        "pending": 0,
        "pruned": 0,
        "cancelled": 0,
    }
    assert hop.json("wait", code=code) == status
    assert hop.json("ls") == [status]


def test_commands_that_cannot_run_say_why(hop):
    assert "command not found" in hop("run", "--no-check", "--", "no-such-program", code=127).stdout
    assert "bash -c" in hop("run", "--no-check", "--", "echo a && echo b", code=127).stdout
    script = hop.write("script", "echo plain")
    assert "Permission denied" in hop("run", "--no-check", "--", "./script", code=126).stdout
    script.chmod(0o755)
    assert hop("run", "--no-check", "--", "./script").stdout == "plain\n"
    hop.write("script", "#!/bin/sh\r\necho")
    assert "Windows line endings" in hop("run", "--no-check", "--", "./script", code=127).stdout


def test_a_task_gets_no_input_and_default_signals(hop):
    def ignore_signals():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    assert hop("run", "--", "cat", input="not for the task").stdout == ""
    done = hop("run", "--", "grep", "-E", "SigIgn|SigBlk", "/proc/self/status", preexec_fn=ignore_signals)
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in done.stdout.splitlines()] == [0, 0]


def test_a_tasks_variables(hop):
    done = hop("run", "--", "python", "-c", "import json, os; print(json.dumps(dict(os.environ)))", env={"MINE": "1"})
    env = json.loads(done.stdout)
    assert [env[f"GPUHOP_{name}"] for name in ("JOB", "TASK", "SLOT", "ATTEMPT")] == [hop.status()["id"], "0", "0", "0"]
    assert (env["MINE"], env["CUDA_VISIBLE_DEVICES"], env["PET_NPROC_PER_NODE"]) == ("1", "", "1")
    assert Path(env["GPUHOP_OUT"]).is_dir()
    assert env["PET_MASTER_PORT"] == env["MASTER_PORT"]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", int(env["MASTER_PORT"])))


def test_secrets_and_inherited_variables_are_not_stored(hop):
    env = {"TOKEN": "hunter2-secret", "OTHER": "inherited-value"}
    command = ["--secret", "TOKEN", "--setup", "true", "--", "bash", "-c", '[ "${#TOKEN}" = 5 ]']
    assert "hunter2" not in hop("run", "--dry-run", *command, env=env).stdout
    hop("run", *command, env=env, code=1)
    stored = b"".join(path.read_bytes() for path in hop.home.rglob("*") if path.is_file())
    assert b"hunter2" not in stored
    assert b"inherited-value" not in stored
    assert "TOKEN" in hop.refused("resume", "bash")
    hop("resume", "bash", env={"TOKEN": "fresh"})
    assert "not set" in hop.refused("run", *command)
    assert "hunter2" not in hop.refused("run", "--secret", "TOKEN=hunter2", "--", "true")


def test_setup_runs_once_and_its_exports_are_inherited(hop):
    hop.write("tools/tool", '#!/bin/bash\necho "$A" "${GONE-unset}" "$(greet)" "${PWD##*/}"').chmod(0o755)
    setup = "echo once >> count; export A='x  y' PATH=$PWD/tools:$PATH; unset GONE; trap true EXIT; cd /"
    function = "greet() { echo hello; }; export -f greet"
    hop("sweep", "--setup", setup, "--setup", function, "-p", "n=1..3", "--", "tool", "{n}", env={"GONE": "1"})
    assert hop.outputs() == [["x  y unset hello project"]] * 3
    assert hop.lines("count") == ["once"]


@pytest.mark.parametrize(
    "setup", ["echo oops; false; touch later", "echo oops; false && true", "echo oops; exec true", "echo oops; exit 0"]
)
def test_a_failing_setup_starts_no_task(hop, setup):
    done = hop("run", "--setup", setup, "--setup", "touch later", "--", "touch", "ran", code=1)
    assert "oops" in done.stderr
    assert os.listdir(hop.cwd) == []
    assert "setup" in hop.status()["reason"]
    assert hop("logs").stdout == "oops\n"


def test_a_server_started_by_setup_lasts_as_long_as_the_job(hop):
    hop("run", "--setup", "sleep 300 & echo $! > pid", "--", "bash", "-c", "kill -0 $(cat pid)")
    assert not is_alive(hop.lines("pid")[0])


def test_a_hang_up_leaves_the_job_running(hop):
    terminal = Terminal(hop, "run", "--", "bash", "-c", f"echo ready; {HOLD}")
    terminal.expect("ready\r\n")
    terminal.hang_up()
    terminal.process.wait()
    assert hop.status()["state"] == "running"
    hop.write("go", "")
    hop("wait")


def test_ctrl_c_cancels_run_but_only_stops_wait(hop):
    terminal = Terminal(hop, "run", "--", "bash", "-c", f"trap 'echo saved; exit' TERM; echo ready; {HOLD}")
    terminal.expect("ready\r\n")
    watcher = Terminal(hop, "logs", "-f")
    watcher.expect("ready")
    watcher.type("\x03")
    assert watcher.process.wait() == 130
    assert hop.status()["state"] == "running"
    terminal.type("\x03")
    terminal.expect("was cancelled")
    assert "saved\r\n" in terminal.screen
    assert terminal.process.wait() == 1
    assert hop.status()["state"] == "cancelled"


def test_logs_follow_to_the_end(hop):
    job = hop.start("run", "--", "bash", "-c", f"echo one; {HOLD}; echo two")
    client = hop.popen("logs", "-f", job)
    assert client.stdout.readline() == b"one\n"
    hop.write("go", "")
    assert client.communicate()[0] == b"two\n"


def test_detach_prints_the_id_and_holds_no_pipe(hop):
    job = hop("run", "-d", "--", "bash", "-c", HOLD).stdout.strip()
    until((hop.cwd / "started").exists)
    assert hop.status(job)["tasks"]["running"] == 1


def test_workdir(hop):
    (hop.cwd / "sub").mkdir()
    assert hop("run", "--workdir", "sub", "--", "pwd").stdout == f"{hop.cwd}/sub\n"
    assert "does not exist" in hop.refused("run", "--workdir", "missing", "--", "pwd")


def test_a_dry_run_leaves_no_trace(hop):
    shutil.rmtree(hop.home, ignore_errors=True)  # It may hold a runner that the fixture has compiled.
    assert "touch 'a b'" in hop("run", "--dry-run", "--", "touch", "a b").stdout
    assert hop.json("sweep", "--dry-run", "-p", "n=1,2", "--", "touch", "{n}")["commands"] == [
        ["touch", "1"],
        ["touch", "2"],
    ]
    assert not hop.home.exists()
    assert os.listdir(hop.cwd) == []


def test_a_login_node_is_not_flooded(hop):
    login = {"SLURM_CONF": str(hop.write("slurm.conf", ""))}
    assert "--on local" in hop.refused("run", "--", "true", env=login)
    hop.write("gpuhop.toml", '[defaults]\non = "local"')
    assert "--on local" in hop.refused("run", "--", "true", env=login)
    hop("run", "--on", "local", "--", "true", env=login)
    hop("run", "--", "true", env={**login, "SLURM_JOB_ID": "7"})
    hop.gpus(1)
    hop("run", "--", "true", env=login)
