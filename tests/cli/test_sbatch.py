"""Batch scripts on a machine that has no Slurm."""

import json
import shlex
import textwrap

import pytest

from harness import advised_commands, is_alive, until

pytestmark = pytest.mark.runner


def script(hop, text, name="job.sbatch"):
    hop.write(name, "#!/bin/bash\n" + textwrap.dedent(text))
    return name


def test_a_script_gets_its_gpus_arguments_variables_and_files(hop):
    hop.gpus(4)
    text = """\
        #SBATCH -J "my run" --gres=gpu:2 -t 5  # minutes
        #SBATCH --out logs/%x-%j.out
        #SBATCH -e logs/deep/%u.err
        #SBATCH -p gpu --mem=8G -c 3 --export=ALL,MODE=fast
        module purge; module load cuda
        cd "$SLURM_SUBMIT_DIR"
        echo "$SLURM_JOB_NAME|$CUDA_VISIBLE_DEVICES|$SLURM_GPUS_ON_NODE|$SLURM_CPUS_PER_TASK|$MODE|$1|$2|${MASTER_ADDR-}"
        [ "$(scontrol show hostnames $SLURM_JOB_NODELIST)" = "$SLURMD_NODENAME" ] && echo $SLURM_JOB_ID >id
        scontrol show hostnames 'n[09-10]' >&2
        exit 3
    """
    done = hop("sbatch", "--snapshot", script(hop, text), "{index} $x", "--json", code=3)
    line = "my run|0,1|2|3|fast|{index} $x|--json|\n"
    assert line in done.stdout
    assert done.stdout.count("did nothing") == 1
    assert "these directives mean nothing: --partition=gpu --mem=8G\n" in done.stderr
    status = hop.status()
    fetched = hop.cwd / "gpuhop-out" / status["id"]
    (job_id,) = hop.lines(f"{status['folder']}/code/id")
    assert (status["name"], (fetched / f"logs/my run-{job_id}.out").read_text()) == ("my run", line)
    (errors,) = fetched.glob("logs/deep/*.err")
    assert errors.read_text().endswith("did nothing\nn09\nn10\n")
    assert sorted(hop("logs").stdout.splitlines()) == sorted((line + errors.read_text()).splitlines())


def test_options_override_directives_which_override_the_config(hop):
    hop.gpus(4)
    hop.write("gpuhop.toml", '[defaults]\ngpus = 3\ntime = "9h"\nenv = {A = "config"}\nwarm = true')
    name = script(hop, "#SBATCH --gpus=2 --time=1-2 --export=A=script\ntrue")

    def seen(*options):
        settings = hop.json("sbatch", "--dry-run", *options, name)["settings"]
        return settings["gpus"], settings["time"], settings["env"]["A"]

    assert seen() == (2, 26 * 3600, "script")
    assert seen("--sbatch=--gres=gpu:4", "--sbatch=-t 1:30") == (4, 120, "script")
    assert seen("-g", 1, "-t", "5s", "-e", "A=flag", "--sbatch=--gres=gpu:4") == (1, 5, "flag")
    script(hop, "true")
    assert seen() == (3, 9 * 3600, "config")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_runs(hop, encoding):
    hop.write("w.sh", "#!/usr/bin/env bash\r\n#SBATCH -J é\r\necho $SLURM_JOB_NAME".encode(encoding))
    assert hop("sbatch", "w.sh").stdout == "é\n"


def test_the_interpreter_is_the_scripts_own(hop):
    hop.write("p.py", "#!/usr/bin/env python3\n#SBATCH -n 2\nimport os\nprint(os.environ['SLURM_NTASKS'])")
    hop.write("login.sh", "#!/bin/bash -l\nshopt -q login_shell && srun echo $1")
    (hop.folder / ".bash_profile").write_text("PATH=/usr/bin:/bin")
    assert (hop("sbatch", "p.py").stdout, hop("sbatch", "login.sh", "yes").stdout) == ("2\n", "yes\n")


def test_export_none_input_and_chdir(hop):
    hop.write("sub/in.txt", "given\n")
    text = '#SBATCH --export=KEPT -D sub -i in.txt -o /dev/null\ncat; echo "$KEPT|$GONE|${PWD##*/}|${SLURM_SUBMIT_DIR##*/}"'
    done = hop("sbatch", script(hop, text), env={"KEPT": "k", "GONE": "g"})
    assert done.stdout == "given\nk||sub|project\n"
    assert list(hop.cwd.rglob("*.out")) == []


def test_srun_starts_ranks_and_passes_on_their_failure(hop):
    hop.gpus(2)
    text = """\
        #SBATCH --ntasks-per-node=2 --gpus-per-task=1
        echo in | srun -l sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $CUDA_VISIBLE_DEVICES $(cat)' | sort
        srun --gpu-bind=none -o rank-%t.txt printenv CUDA_VISIBLE_DEVICES
        for n in 0 1; do srun -n1 --gres=gpu:1 --exclusive sh -c 'touch on$CUDA_VISIBLE_DEVICES; until [ -e on0 -a -e on1 ]; do sleep .02; done' & done; wait
        srun -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 300; exit 1' 2>/dev/null || echo stopped
        srun sh -c 'exit $((SLURM_PROCID * 7))'
    """
    lines = hop("sbatch", script(hop, text), code=7).stdout.splitlines()
    assert lines[:3] == ["0: 0/2 0 in", "1: 1/2 1 in", "stopped"]
    assert lines[3].endswith("task 1: Exited with exit code 7")
    assert hop.lines("rank-0.txt") == hop.lines("rank-1.txt") == ["0,1"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#SBATCH -N 2\ntrue", "2 nodes (--nodes)"),
        ("#SBATCH -n 8 --ntasks-per-node 4\ntrue", "2 nodes"),
        ("srun --multi-prog x.conf", "--multi-prog is not supported"),
        ("#SBATCH -n 2\nsrun --mpi=pmix ./a.out", "--mpi=pmix"),
        ("#SBATCH -d afterok:1\ntrue", "--dependency"),
        ("#SBATCH -N1\n#SBATCH hetjob\n#SBATCH -N1\ntrue", "heterogeneous"),
        ("#SBATCH --array=5-1\ntrue", "--array=5-1 is not valid"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(hop, text, words):
    assert words in hop.refused("sbatch", script(hop, text))


def test_other_refusals(hop):
    hop.write("bare.sh", "echo hi")
    assert "#!/bin/bash" in hop.refused("sbatch", "bare.sh")
    assert "cannot read nope.sh" in hop.refused("sbatch", "nope.sh")
    assert "--sbatch=--partition=VALUE" in hop.refused("sbatch", "-p", "debug", "bare.sh")
    assert "the script needs a GPU" in hop.refused("sbatch", script(hop, "#SBATCH -a 0-1 -G 1"))
    assert "has no --array" in hop.refused("sbatch", "--per-gpu", 2, script(hop, "true"))


def test_a_step_that_is_refused_as_it_runs_fails_the_job(hop):
    done = hop("sbatch", script(hop, "FLAGS=--pty; srun $FLAGS true; echo went on"), code=1)
    assert "srun's --pty is not supported\nwent on" in done.stdout
    assert "--pty is not supported" in hop.json("why")["summary"]


def test_a_script_that_submits_another_is_warned_of_and_fails_without_slurm(hop):
    for folder in ("/usr/bin", "/bin"):  # The test clusters' Slurm may be installed there.
        hop.env["PATH"] = hop.env["PATH"].replace(f":{folder}", "")
    (hop.folder / "bin/bash").symlink_to("/bin/bash")
    done = hop("sbatch", script(hop, "sbatch next.sh; echo went on"), code=1)
    assert ("it calls sbatch" in done.stderr, "To chain jobs, use --after\nwent on" in done.stdout) == (True, True)


def test_what_a_script_leaves_running_is_stopped_and_its_renamed_log_is_whole(hop):
    text = """\
        #SBATCH -o first
        exec > >(sleep 0.2; cat)
        sleep 300 & echo $! >pid
        mv first second; echo after
    """
    hop("sbatch", script(hop, text))
    assert (is_alive(hop.lines("pid")[0]), hop.lines("second"), (hop.cwd / "first").exists()) == (
        False,
        ["after"],
        False,
    )


def test_results_that_are_left_in_the_snapshot_are_named(hop):
    done = hop("sbatch", "--snapshot", script(hop, "mkdir results; echo 42 | tee results/acc 'a[1].pt'"))
    hop(*shlex.split(done.stderr.partition("To get them now: gpuhop ")[2].splitlines()[0]))
    (fetched,) = hop.cwd.glob("gpuhop-out/*/")
    assert hop.lines(fetched / "results/acc") == hop.lines(fetched / "a[1].pt") == ["42"]
    assert "not downloaded" not in hop("wait").stderr


@pytest.mark.slow
def test_a_script_that_requeues_itself_at_every_start_fails(hop):
    done = hop("sbatch", script(hop, "false || scontrol requeue $SLURM_JOB_ID"), code=1)
    assert (hop.tasks()[0]["attempts"], "not started again" in done.stderr) == (11, True)


def test_leaving_the_snapshot_is_warned_of(hop):
    name = script(hop, "cd ~/project\ntrue\n#SBATCH -t 5")
    errors = hop("sbatch", "--dry-run", "--snapshot", name).stderr
    assert ("`cd ~/project` it leaves its snapshot" in errors, "Not read: line 4" in errors) == (True, True)
    assert "snapshot" not in hop("sbatch", "--dry-run", name).stderr


ARRAY = """\
    #SBATCH --array=1-7:2%2 --gres=gpu:1
    mkdir running/$SLURM_ARRAY_TASK_ID; sleep 0.2; ls running | wc -l >>at-once; rmdir running/$SLURM_ARRAY_TASK_ID
    echo loss=$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP
    [ $SLURM_ARRAY_TASK_ID != 5 -o -n "$FIX" ] || python3 -m nope
"""


def test_an_array_is_a_sweep(hop):
    hop.gpus(4)
    (hop.cwd / "running").mkdir()
    job = hop.json("sbatch", script(hop, ARRAY), code=1)
    assert max(hop.lines("at-once")) <= "2"
    assert [(task["parameters"]["index"], task["state"]) for task in hop.tasks()][1:3] == [
        ("3", "succeeded"),
        ("5", "failed"),
    ]
    assert "index=5" in hop("status").stdout
    assert hop.json("why")["cause"] == "missing-module"
    assert hop.json("resume", job["id"], "-e", "FIX=1")["state"] == "succeeded"
    assert hop("logs", "--task", 2).stdout == "loss=5 of 4 1 7 2\n"
    assert [row["metrics"]["loss"] for row in hop.json("report")["task_list"]] == [1, 3, 5, 7]
    assert sorted(path.name.partition("_")[2] for path in hop.cwd.glob("slurm-*")) == [
        f"{n}.out" for n in (1, 3, 5, 5, 7)
    ]


def test_the_advice_for_an_edited_script_works(hop):
    name = script(hop, "#SBATCH -a 0-2 -t 10\necho $1; [ $SLURM_ARRAY_TASK_ID = 0 ] || ./missing")
    hop("sbatch", "--snapshot", name, "a b", code=1)
    hop.write("missing", "#!/bin/sh").chmod(0o755)
    hop.write(".gitignore", "missing")
    (advised,) = (words for words in advised_commands(hop) if words[0] == "sbatch")
    assert advised[-2:] == [name, "a b"]
    hop(*advised)
    assert [task["attempts"] for task in hop.tasks()] == [0, 1, 1]


def test_the_dry_runs_job_does_the_same(hop):
    hop.gpus(2)
    name = script(hop, "#SBATCH -J same -a 2,4-5 -G 1 -t 3\necho $SLURM_ARRAY_TASK_ID $1 ${#CUDA_VISIBLE_DEVICES}")
    plan = hop.json("sbatch", "--dry-run", name, "x")
    assert plan.keys() >= hop.json("run", "--dry-run", "--", "true").keys()
    assert (plan["total"], plan["settings"]["time"], plan["settings"]["gpus"]) == (3, 180, 1)
    assert plan["toml"] in hop("sbatch", "--dry-run", name, "x").stdout
    hop.write("gpuhop.toml", plan["toml"])
    hop("sweep", "--job", "same")
    assert hop.outputs() == [["2 x 1"], ["4 x 1"], ["5 x 1"]]


def test_python(hop):
    script(hop, "#SBATCH -a 0-1\necho $SLURM_ARRAY_TASK_ID $@")
    done = hop.python("job = gpuhop.sbatch('job.sbatch', 'a', 2, time='1m'); job.wait(check=True); print(job.logs(1))")
    assert done.stdout == "1 a 2\n\n"


@pytest.mark.slow
def test_each_element_has_its_own_time(hop):
    name = script(hop, "#SBATCH -a 0-2%1\nsleep $((SLURM_ARRAY_TASK_ID == 1 ? 9 : 1))")
    job = hop.json("sbatch", "-t", "2.5s", name, code=1)
    assert [task["state"] for task in hop.tasks()] == ["succeeded", "timeout", "succeeded"]
    assert ["resume", job["id"], "-t", "1m"] in advised_commands(hop)


@pytest.mark.slow
@pytest.mark.parametrize("receiver", ["script", "step"])
def test_a_script_is_warned_and_requeues_itself(hop, receiver):
    body = """trap 'echo saved; scontrol requeue $SLURM_JOB_ID; exit 0' USR1; echo run ${SLURM_RESTART_COUNT:-0}; [ "$SLURM_RESTART_COUNT" ] || { sleep 300 & wait; }"""
    hop.write("body.sh", body)
    flag, command = ("B:USR1", ". body.sh") if receiver == "script" else ("USR1", "srun bash body.sh")
    name = script(hop, f"#SBATCH -t 1 --signal={flag}@58 --open-mode=append -o out\n{command}")
    assert hop.json("sbatch", name)["state"] == "succeeded"
    assert hop.lines("out") == ["run 0", "saved", "run 1"]


@pytest.mark.slow
def test_a_script_that_exits_after_its_warning_is_unfinished(hop):
    name = script(hop, "#SBATCH -t 1 --signal=B:TERM@59\ntrap 'kill $!; exit 0' TERM; sleep 300 & wait")
    status = hop.json("sbatch", name, code=1)
    assert (status["state"], "--signal" in status["reason"]) == ("timeout", True)


@pytest.mark.slow
def test_a_cancel_lets_the_ranks_save(hop):
    hop.write("rank.sh", "trap 'sleep 0.3; echo saved; exit 0' TERM; echo ready; sleep 300 & wait")
    job = hop.start("sbatch", script(hop, "#SBATCH -n 2\nsrun bash rank.sh"))
    until(lambda: hop("logs").stdout.count("ready") == 2)
    assert json.loads(hop("cancel", "--json", job).stdout)["state"] == "cancelled"
    assert hop("logs").stdout.count("saved") == 2


def test_a_named_job_gives_a_script_its_chain_and_name_overrides_the_directive(hop, hook):
    first = hop.json("run", "--name", "first", "--", "false", code=1)["id"]
    hop.write("gpuhop.toml", f'[jobs.j]\nafter = ["first"]\nnotify = "{hook.url}"\non-end = "touch ended"')
    name = script(hop, "#SBATCH -J theirs -o %x.out\necho $SLURM_JOB_NAME")
    assert first in hop.json("sbatch", "--job", "j", name, code=1)["reason"]
    assert ([post["state"] for post in hook.posts], (hop.cwd / "ended").exists()) == (["cancelled"], True)
    hop("sbatch", "--name", "mine", name)
    assert hop.lines("mine.out") == ["mine"]
