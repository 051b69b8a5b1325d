import functools
import re
import resource
import subprocess

import pytest

from harness import Terminal, until

pytestmark = pytest.mark.runner


def test_lines_run_in_bash_and_are_numbered_as_tacc_numbers_them(hop):
    show = "echo $GPUHOP_TASK $LAUNCHER_JID $LAUNCHER_NJOBS {1..2}"
    hop.write("jobs", f"{show}\n\n# a comment\n{show} \\\n  more\n{show}")
    assert hop.json("sweep", "-f", "jobs")["tasks"]["total"] == 3
    assert hop.outputs() == [["0 1 6 1 2"], ["1 3 6 1 2 more"], ["2 5 6 1 2"]]


def test_plain_lines_behave_as_under_bash(hop):
    hop.write("no-shebang", "echo script $1").chmod(0o755)
    hop.write("../.bashrc", "echo banner")
    lines = "./no-shebang  a=1\nA=2 printenv A\nbasename x\nexit 4\nnowhere\necho -e --version\n"
    setup = "basename() { echo function; }; export -f basename"
    hop("sweep", "--setup", setup, "-f", "-", input=lines, code=1, env={"SSH_CLIENT": "127.0.0.1 1 22"})
    assert [task["exit_code"] for task in hop.tasks()] == [0, 0, 0, 4, 127, 0]
    assert hop.outputs() == [
        ["script a=1"],
        ["2"],
        ["function"],
        ["bash: line 1: nowhere: command not found"],
        ["--version"],
    ]


def test_standard_input_is_not_swallowed_by_a_task(hop):
    hop("sweep", "--slots", "1", "-f", "-", input="cat; echo a\necho b\n")
    assert hop.outputs() == [["a"], ["b"]]


def test_a_table_and_a_grid_multiply(hop):
    hop.write("runs.csv", "\ufeffmodel;lr\r\nsmall;1e-4\r\n;\r\n$big one;0.10\r\n")
    hop("sweep", "--table", "runs.csv", "-p", r"s=007,a\,b", "--", "echo", "{model}:{lr}:{s}", "{other} {}")
    values = ["small:1e-4:007", "small:1e-4:a,b", "$big one:0.10:007", "$big one:0.10:a,b"]
    assert hop.outputs() == [[f"{value} {{other}} {{}}"] for value in values]
    assert hop.tasks()[3]["parameters"] == {"model": "$big one", "lr": "0.10", "s": "a,b"}


def test_tacc_variables_stand_in_for_options(hop):
    hop.write("work/jobs", "echo ${PWD##*/} $LAUNCHER_TSK_ID $LAUNCHER_PPN $LAUNCHER_NPROCS $LAUNCHER_NHOSTS\n" * 3)
    env = {"LAUNCHER_JOB_FILE": "jobs", "LAUNCHER_WORKDIR": "work", "LAUNCHER_PPN": "3"}
    hop("sweep", env=env)
    assert hop.outputs() == [[f"work {slot} 3 3 1"] for slot in range(3)]
    hop("sweep", "--slots", "1", env=env)
    assert hop.outputs() == [["work 0 1 1 1"]] * 3


def test_launcher_ppn_spreads_over_gpus(hop):
    hop.gpus(2)
    hop("sweep", "-f", "-", input="echo $CUDA_VISIBLE_DEVICES\n" * 4, env={"LAUNCHER_PPN": "4"})
    assert hop.outputs() == [["0"], ["1"], ["0"], ["1"]]


def test_pylauncher_files(hop):
    alone = "mkdir lock && sleep 0.1 && rmdir lock && echo out_PYL_ID,PYLTID $OMP_NUM_THREADS"
    hop.write("jobs", f"# comment\n9999,{alone}\n\n  9999,{alone}\n")
    hop("sweep", "--format", "pylauncher", "-f", "jobs")
    assert hop.outputs() == [["out_0,0 9999"], ["out_1,1 9999"]]
    assert "--format pylauncher" in hop("sweep", "--dry-run", "-f", "jobs").stderr


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        (["-f", "jobs"], "", "no commands"),
        (["-f", "jobs"], "true\n#DISBATCH BARRIER\n", "line 2: #DISBATCH"),
        (["-f", "jobs"], "PYL_MPIEXEC ./a.out\n", "PYL_MPIEXEC"),
        (["-f", "jobs"], "true\necho " + "x" * 140_000, "line 2, is too long"),
        (["-f", "job"], "true", "Did you mean 'jobs'"),
        (["-f", "jobs", "--", "echo"], "true", "cannot go with a command"),
        (["-p", "seed=1", "--", "echo", "{lr}", "{sead}"], "", "nearest placeholder is {sead}"),
        (["-p", "a=1..4000", "-p", "b=1..4000", "--", "echo", "{a}{b}"], "", "10,000,000"),
        (["-p", "a=1," + "x" * 70_000, "--", "echo", "{a}{a}"], "", "too long"),
        (["-p", "a=1", "-p", "a=2", "--", "echo", "{a}"], "", "given twice"),
        (["-f", "jobs", "-f", "jobs"], "true", "given twice"),
        (["--jobs", "2", "-f", "jobs"], "true", "has no scheduler"),
        (["--nodes", "2", "-f", "jobs"], "true", "not a Slurm allocation"),
        (["--", "echo"], "", "a sweep needs"),
        (["--slots", "2", "--per-gpu", "2", "-f", "jobs"], "true", "cannot go with --per-gpu"),
        (["-e", "CUDA_VISIBLE_DEVICES=0", "-f", "jobs"], "true", "gpuhop sets"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(hop, arguments, content, words):
    hop.write("jobs", content)
    assert words in hop.refused("sweep", *arguments)


def test_a_final_ampersand_hides_no_failure(hop):
    assert "final &" in hop("sweep", "-f", "-", input="false &\necho \\&\n", code=1).stderr
    assert [task["exit_code"] for task in hop.tasks()] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "n=1", "--", "env", "CUDA_VISIBLE_DEVICES=0", "train", "{n}"], "sets CUDA_VISIBLE_DEVICES"),
        (["-p", "n=1", "--", "train", "{n}", "--model={model}"], "{model} is not a parameter"),
        (["-p", "n=1, 2", "--", "train", "{n}"], "has a space"),
    ],
)
def test_likely_slips_are_pointed_out(hop, arguments, words):
    assert words in hop("sweep", "--dry-run", *arguments).stderr


def test_an_endless_file_is_refused(hop):
    with subprocess.Popen(["yes", "true"], stdout=subprocess.PIPE) as source:
        client = hop.popen("sweep", "-f", "-", stdin=source.stdout)
        assert b"10,000,000" in client.communicate()[1]
        source.kill()


def test_the_ending_names_failures_and_how_to_retry(hop):
    done = hop(
        "sweep", "-p", "n=0..2", "--", "bash", "-c", "seq 100; printf 'bar\\rlast {n}'; exit $(({n} % 2 * 3))", code=1
    )
    job = hop.status()["id"]
    assert done.stdout == ""
    assert "\x1b" not in done.stderr
    assert re.search(r"task 1 failed with exit code 3 .*: n=1\n(    \| \d+\n){4}    \| last 1\n", done.stderr)
    assert done.stderr.endswith(f"gpuhop resume {job}\n")


def test_a_terminal_gets_a_live_view(hop):
    hop.gpus(2)
    hop.write("jobs", "echo [bold]boom; exit 3\nuntil [ -e go ]; do sleep 0.02; done # slow\n")
    terminal = Terminal(hop, "sweep", "-f", "jobs")
    for text in ("1 failed, 1 running", "GPU 1  task 1", "left", "latest failure: task 0", "| [bold]boom"):
        terminal.expect(text)
    hop.write("go", "")
    terminal.expect("gpuhop resume")
    assert terminal.process.wait() == 1


def test_status_lists_tasks(hop):
    hop.gpus(1)
    hop("sweep", "--retries", "1", "-p", "code=0,4", "--", "bash", "-c", "exit {code}", code=1)
    rows = [line.split() for line in hop("status").stdout.splitlines()[-3:]]
    assert [row[:3] + row[4:] for row in rows] == [
        ["TASK", "STATE", "GPU", "ATTEMPTS", "EXIT", "PARAMETERS"],
        ["0", "succeeded", "0", "1", "0", "code=0"],
        ["1", "failed", "0", "2", "4", "code=4"],
    ]


def test_status_of_a_huge_sweep_is_short_and_shows_what_matters(hop):
    job = hop.start(
        "sweep", "--slots", "1", "-p", "n=0..99999", "--", "bash", "-c", "[ {n} = 90 ] && sleep 300; [ {n} != 70 ]"
    )
    until(lambda: hop.status(job)["tasks"]["succeeded"] == 89)
    text = hop("status").stdout
    assert len(text.splitlines()) < 60
    assert re.search(r"^70 +failed", text, re.M)
    assert re.search(r"^90 +running", text, re.M)
    assert [task["task"] for task in hop.json("status", "--state", "failed")["task_list"]] == [70]


def test_concurrent_tasks_have_their_own_slot_port_and_folder(hop):
    hop("sweep", "--slots", "4", "-f", "-", input="echo $GPUHOP_SLOT; echo $MASTER_PORT; echo $GPUHOP_OUT\n" * 4)
    assert [len(set(column)) for column in zip(*hop.outputs(), strict=True)] == [4, 4, 4]


@pytest.mark.slow
def test_open_files_neither_leak_nor_run_out(hop):
    hop("sweep", "--slots", "1", "-f", "-", input="sleep 1.5; ls /proc/$PPID/fd | wc -l\n" * 3)
    assert max(int(lines[0]) for lines in hop.outputs()) - int(hop.outputs()[0][0]) < 2
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    few = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, hard))
    hop("sweep", "--slots", "100", "-f", "-", input="sleep 0.5\n" * 100, preexec_fn=few)


def test_following_the_logs_of_a_sweep(hop):
    job = hop.start(
        "sweep",
        "--slots",
        "1",
        "-p",
        "n=0..2",
        "--",
        "bash",
        "-c",
        "printf a{n}; until [ -e go ]; do sleep 0.02; done; printf b",
    )
    whole, one = hop.popen("logs", "-f", job), hop.popen("logs", "-f", "--task", "2", job)
    one.stderr.readline()
    hop.write("go", "")
    assert whole.communicate()[0] == b"[0] a0b\n[1] a1b\n[2] a2b\n"
    assert one.communicate()[0] == b"a2b"
    assert "0 to 2" in hop.refused("logs", "--task", "3")


def test_following_a_sweep_shows_a_progress_bar_move(hop):
    script = "printf '\\r{n} 10%%'; until [ -e go ]; do sleep 0.05; done; printf '\\r{n} 20%%'; sleep 300"
    job = hop.start("sweep", "-p", "n=7", "--", "sh", "-c", script)
    follower = hop.popen("logs", "-f", job, text=True)
    assert follower.stdout.readline().endswith("] 7 10%\n")
    hop.write("go", "")
    assert follower.stdout.readline().endswith("] 7 20%\n")
