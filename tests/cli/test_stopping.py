"""Each program that would save gets the signal once, and its helpers none. See also `test_stopping_torch.py`."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import Terminal, is_alive, until
from stopping import add_programs, await_programs, cancel_when_up, events

pytestmark = [pytest.mark.runner, pytest.mark.slow]

SAVED = ["SIGTERM", "saved"]
NEXT = "; echo 'script went-on' >> events"
POPEN = (
    "import signal, subprocess, sys, time, saver\nchild = subprocess.Popen([sys.executable, 'saver.py', 'a', '1'])\n"
)


@pytest.fixture(autouse=True)
def programs(hop):
    add_programs(hop)


@pytest.mark.parametrize(
    "line",
    [
        "python saver.py a",
        "cd . && python saver.py a" + NEXT,
        "sh -c 'python saver.py a; echo inner went-on >> events'" + NEXT,
        "for name in a b; do python saver.py $name; done",
        "python saver.py a & wait" + NEXT,
        "timeout 300 python saver.py a" + NEXT,
        "uv run --offline --no-project python saver.py a" + NEXT,
        "uv run --offline --no-project bash -c 'python saver.py a; true'",
        """python -c 'import os; [os.system("python saver.py " + name) for name in "ab"]'""",
        "setsid python saver.py a; sleep 300",
        "yes | python saver.py a",
    ],
)
def test_a_program_under_wrappers_saves_once_and_no_script_goes_on(hop, line):
    assert cancel_when_up(hop, "run", "--", "bash", "-c", line) == {"a": SAVED}


@pytest.mark.parametrize(
    "line",
    [
        "python saver.py a 2>&1 | tee log",
        "python saver.py a | grep --line-buffered saving | tee log; true",
        "python saver.py a > >(tee log)",
        "exec > >(tee log); python saver.py a; true",
        "exec > >(tee log); trap 'sleep 0.3; echo a is saving; exit' TERM; echo a up >> events; sleep 300 & wait",
    ],
)
def test_tee_carries_what_is_printed_while_saving(hop, line):
    cancel_when_up(hop, "sweep", "-f", hop.write("lines", line))
    assert (hop.lines("log"), hop.outputs()) == (["a is saving"], [["a is saving"]])


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(
    ("trap", "command"),
    [
        ("", "python saver.py a"),
        ("kill $!; wait $!;", "python saver.py a & wait"),
        ("wait $!;", "python saver.py a & wait"),
        ("", "python saver.py a & wait"),
    ],
    ids=["foreground", "forwards", "waits", "leaves"],
)
def test_a_trap_and_the_scripts_child_each_get_one_signal(hop, shell, trap, command):
    script = f"trap 'echo script SIGTERM >> events; {trap} exit' TERM; {command}{NEXT}"
    assert cancel_when_up(hop, "run", "--", shell, "-c", script) == {"a": SAVED, "script": ["SIGTERM"]}


@pytest.mark.parametrize(
    ("trap", "command"), [("", "sleep 300"), ("", "sleep 300 & wait"), ("wait;", "sleep 300 & wait")]
)
def test_a_trap_runs_although_its_command_has_no_handler(hop, trap, command):
    script = f"trap '{trap} sleep 0.5 && echo script saved >> events; exit' TERM; (sleep 0.2; echo script up >> events) & {command}"
    assert cancel_when_up(hop, "run", "--", "bash", "-c", script) == {"script": ["saved"]}


def test_a_trap_on_exit_cleans_up_only_after_the_save(hop):
    script = "trap 'echo a cleaned >> events; kill $!' EXIT; sleep 300 & python saver.py a" + NEXT
    assert cancel_when_up(hop, "run", "--", "bash", "-c", script) == {"a": [*SAVED, "cleaned"]}


def test_a_trap_may_turn_the_signal_into_another(hop):
    hop.write(
        "usr1.py", "import saver, signal\nsaver.listen('a'); signal.signal(15, 0); saver.work('a'); saver.save('a', 1)"
    )
    script = "trap 'kill -USR1 $!; wait $!' TERM; python usr1.py & wait"
    assert cancel_when_up(hop, "run", "--", "bash", "-c", script) == {"a": ["SIGUSR1", "saved"]}


@pytest.mark.parametrize(
    "wrapper",
    [
        "signal.signal(15, lambda *_: child.terminate()); saver.note('w up'); child.wait()",
        "signal.signal(15, lambda *_: (time.sleep(0.5), child.terminate())); saver.note('w up'); child.wait()",
        "signal.signal(15, lambda *_: None); saver.note('w up'); child.wait()",
        "signal.signal(15, lambda *_: None); saver.note('w up')\nwhile child.poll() is None: time.sleep(0.1)",
        "signal.signal(15, lambda *_: sys.exit()); saver.note('w up'); child.wait()",
    ],
    ids=["forwards", "forwards-late", "waits", "polls", "leaves"],
)
def test_the_child_of_a_wrapper_with_a_handler_gets_one_signal(hop, wrapper):
    hop.write("wrapper.py", POPEN + wrapper)
    assert cancel_when_up(hop, "run", "--grace", 5, "--", "python", "wrapper.py", programs=2) == {"a": SAVED}


@pytest.mark.parametrize(
    "waiting",
    ["while child.poll() is None: sum(range(99999))", "for line in child.stdout: print(line)"],
    ids=["computes", "reads"],
)
def test_a_child_that_is_signalled_late_still_has_the_whole_grace(hop, waiting):
    script = f"""
import signal, subprocess, sys, saver
signal.signal(15, lambda *_: None)
child = subprocess.Popen([sys.executable, "saver.py", "a", "2"], stdout=subprocess.PIPE)
{waiting}
"""
    assert cancel_when_up(hop, "run", "--grace", 3, "--", "python", "-c", script) == {"a": SAVED}


def test_workers_that_train_while_their_parent_waits_on_a_queue_each_save(hop):
    script = """
import multiprocessing, saver
saver.listen("parent")
results = multiprocessing.Queue()
for name in "ab": multiprocessing.Process(target=saver.run, args=[name], daemon=True).start()
results.get()
"""
    found = cancel_when_up(hop, "run", "--grace", 3, "--", "python", "-c", script, programs=2)
    assert (found["a"], found["b"]) == (SAVED, SAVED)


@pytest.mark.parametrize(
    "line",
    [
        "output=$(python chatty.py)",
        """python -c 'import subprocess; subprocess.run(["python", "chatty.py"], stdout=-1)'""",
        """python -c 'import pty; pty.spawn(["python", "chatty.py"])'""",
    ],
)
def test_a_wrapper_goes_on_copying_what_is_printed_while_saving(hop, line):
    hop.write("chatty.py", "import saver\nsaver.listen('a'); saver.work('a'); print('x' * 200_000); saver.save('a', 0)")
    assert cancel_when_up(hop, "run", "--grace", 30, "--", "bash", "-c", line + NEXT) == {"a": SAVED}


def test_a_script_does_not_go_on_while_its_daemon_saves(hop):
    line = "(python saver.py a 2 &); until grep -qs SIGTERM events; do sleep 0.05; done; sleep 0.5" + NEXT
    assert cancel_when_up(hop, "run", "--", "bash", "-c", line) == {"a": SAVED}


HELPERS = """
import multiprocessing, os, subprocess, sys, saver
saver.listen("a")
pool = multiprocessing.Pool(1, os.environ.update, [{"WHO": "pool"}])
pool.apply(os.getpid)
plain = subprocess.Popen(["sleep", "300"])
handling = subprocess.Popen([sys.executable, "saver.py", "helper", "0"])
saver.work("a")
saver.save("a", 2)
saver.note(f"a {pool.apply(abs, [-1])} {plain.poll()} {handling.poll()}")
os._exit(0)
"""


@pytest.mark.parametrize("warm", [[], ["--warm"]])
def test_helpers_serve_until_the_program_has_ended_and_then_get_term(hop, warm):
    hop.write("helped.py", HELPERS)
    command = ["sweep", *warm, "--grace", 6, "-p", "n=0", "--", "python", "helped.py", "{n}"]
    assert cancel_when_up(hop, *command, programs=2)["a"] == [*SAVED, "1 None None"]
    assert [event for event in hop.lines("events")[5:] if "helper" in event] == ["helper SIGTERM", "helper saved"]


@pytest.mark.parametrize("parent", ["", "saver.listen('parent')"])
def test_processes_that_a_parent_only_joins_each_save(hop, parent):
    script = f"""
import multiprocessing, saver
{parent}
shared = multiprocessing.Queue()
children = [multiprocessing.Process(target=saver.run, args=[name]) for name in "ab"]
for child in children: child.start()
for child in children: child.join()
"""
    found = cancel_when_up(hop, "run", "--", "python", "-c", script, programs=2)
    assert (found["a"], found["b"]) == (SAVED, SAVED)


@pytest.mark.parametrize("on_term", ["", "child.terminate()"])
def test_a_rank_that_the_first_rank_started_gets_one_signal(hop, on_term):
    script = f"""
import os, subprocess, sys, saver
child = subprocess.Popen([sys.executable, "saver.py", "b"], env=dict(os.environ, LOCAL_RANK="1"))
saver.listen("a"); saver.work("a"); {on_term}
saver.save("a", 3)
"""
    assert cancel_when_up(hop, "run", "--", "python", "-c", script, programs=2) == {"a": SAVED, "b": SAVED}


def test_a_program_that_takes_the_signal_with_sigwait(hop):
    script = "import signal, saver; signal.pthread_sigmask(0, [15]); saver.note('a up'); signal.sigwait([15]); saver.save('a')"
    assert cancel_when_up(hop, "run", "--", "bash", "-c", f'python -c "{script}" | tee log{NEXT}') == {"a": ["saved"]}


@pytest.mark.parametrize(
    ("options", "name"),
    [(["--task-time", "2s"], "SIGTERM"), (["-t", "2s"], "SIGTERM"), (["-t", "2s", "--save-signal", "USR1"], "SIGUSR1")],
)
def test_a_limit_lets_a_task_save_too(hop, options, name):
    hop("sweep", *options, "-f", "-", input="cd . && python saver.py a | tee log" + NEXT, code=1)
    assert (events(hop.cwd), hop.lines("log")) == ({"a": [name, "saved"]}, ["a is saving"])


def test_ctrl_c_lets_a_task_save(hop):
    terminal = Terminal(hop, "run", "--", "bash", "-c", "python saver.py a" + NEXT)
    await_programs(hop.cwd, 1)
    terminal.type("\x03")
    assert (terminal.finish(), events(hop.cwd)) == (1, {"a": SAVED})


def test_the_survivors_of_a_killed_runner_save_too(hop):
    job = hop.start("run", "--", "bash", "-c", "sleep 1.5; python saver.py a | tee log" + NEXT)
    await_programs(hop.cwd, 1)
    hop.kill_runner(job)
    hop("cancel", job)
    assert (events(hop.cwd), hop.lines("log")) == ({"a": SAVED}, ["a is saving"])


def test_a_save_that_outlasts_the_grace_is_killed_with_its_paused_wrapper(hop):
    script = "echo $$ > pid; python saver.py a 300" + NEXT
    assert cancel_when_up(hop, "run", "--grace", 1, "--", "bash", "-c", script) == {"a": ["SIGTERM"]}
    assert not is_alive(hop.lines("pid")[0])


def test_a_term_that_slurm_sent_to_every_process_is_not_sent_again(hop):
    job = hop.json("run", "-d", "--", "python", "saver.py", "a", 2, env={"SLURM_JOB_ID": "1"})
    await_programs(hop.cwd, 1)
    runner = job["native_id"]
    for pid in [*Path(f"/proc/{runner}/task/{runner}/children").read_text().split(), runner]:
        os.kill(int(pid), signal.SIGTERM)
        time.sleep(0.1)  # Lest two signals merge.
    hop("wait", code=1)
    assert events(hop.cwd) == {"a": SAVED}


@pytest.fixture
def two_nodes(hop):
    """An allocation whose `srun` runs each agent here, and notes its process id under the node's name."""
    hop.write("../bin/scontrol", "#!/bin/sh\necho n1; echo n2").chmod(0o755)
    srun = f'#!/bin/bash\nwhile [[ $1 == -* ]]; do [[ $1 != --nodelist=* ]] || echo $$ > {hop.cwd}/${{1#*=}}; shift; done; exec "$@"'
    hop.write("../bin/srun", srun).chmod(0o755)
    hop.env.update(SLURM_JOB_ID="1", SLURM_JOB_NUM_NODES="2", SLURM_JOB_NODELIST="n[1-2]")


@pytest.mark.parametrize("ending", ["task-time", "cancel"])
def test_the_tasks_of_a_hung_agent_are_given_up_and_its_node_is_named(hop, two_nodes, ending):
    script = "touch began{n}; until [ -e go ]; do sleep 0.05; done"
    job = hop.start("sweep", "--slots", 1, "--task-time", "5s", "--grace", 1, "-p", "n=0..3", "--", "sh", "-c", script)
    until((hop.cwd / "began1").exists)
    os.kill(int(hop.lines("n2")[0]), signal.SIGSTOP)
    if ending == "cancel":
        hop("cancel", job)
    hop.write("go", "")
    done = hop("wait", job, code=int(ending == "cancel"))
    assert "the processes on n2 are given up: its agent has not answered" in done.stderr
    assert ending == "cancel" or sorted(task["attempts"] for task in hop.tasks()) == [1, 1, 1, 2]
