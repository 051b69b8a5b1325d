import collections
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BIN, until

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]


@pytest.fixture
def slurm(site):
    return site.add("s", "login")


def forget(site, accounting):
    """As after MinJobAge."""
    site.drop_in("login", "squeue", "#!/bin/sh\n")
    if not accounting:
        site.drop_in("login", "sacct", "#!/bin/sh\necho 'Slurm accounting storage is disabled' >&2; exit 1")


def test_the_dry_run_is_the_script_that_is_submitted(site, slurm):
    options = ["-g", "h100:2", "-t", "3h30m", "--cpus", "4", "--mem", "1.5G", "--account", "lab", "--qos", "normal"]
    command = [
        "run",
        *options,
        "--sbatch",
        "-C h100",
        '--sbatch=--comment=a "b" #c',
        "--",
        "printenv",
        "CUDA_VISIBLE_DEVICES",
    ]
    shown = slurm(command[0], "--dry-run", *command[1:]).stdout.partition("\n\n")[0]
    assert not Path(site.root("s")).exists()
    job = slurm.json(*command)
    assert slurm("logs").stdout == "0,1\n"
    submitted = Path(job["folder"], "submissions/1.0.sbatch").read_text()
    assert shown.replace(re.search(r"gpuhop-(\w+)-1", shown)[1], job["id"]) + "\n" == submitted
    seen = site.cluster.slurm("scontrol", "show", "job", job["native_id"]).stdout
    assert all(
        words in seen for words in ("TimeLimit=03:30:00", "mem=1.50G", "Features=h100", 'Comment=a "b" #c', "cpu=4")
    )


def test_a_refusal_is_in_slurms_words_and_leaves_nothing(site, slurm):
    assert "Invalid partition" in slurm.refused("run", "--partition", "nope", "--secret", "HOME", "--", "true")
    assert slurm.json("ls", "--on", "s") == list(Path(site.root("s")).glob("jobs/*")) == []


def test_a_queued_job_says_why_and_its_secret_goes_when_cancelled(site, slurm):
    job = slurm.json("run", "-d", "-t", "2d", "--secret", "TOKEN", "--", "true", env={"TOKEN": "s3cr3t"})
    until(lambda: "never start" in slurm.status()["reason"])
    (secret,) = Path(job["folder"]).rglob("*.secrets")
    assert secret.stat().st_mode & 0o777 == 0o600
    assert slurm.json("cancel", job["id"])["state"] == "cancelled"
    assert not secret.exists()
    assert slurm.json("resume", job["id"], "-t", "1h", env={"TOKEN": "x"})["state"] == "succeeded"


def test_running_out_of_memory_outranks_exit_0(slurm):
    hog = "python3 -c 'b = b\"x\" * (300 << 20)'; exit 0"
    status = slurm.json("run", "--mem", "100M", "--", "sh", "-c", hog, code=1)
    assert (status["state"], status["tasks"]["failed"]) == ("oom", 1)
    assert slurm.json("resume", status["id"], "--mem", "1G")["state"] == "succeeded"
    status = slurm.json("sweep", "--mem", "100M", "-f", "-", input=f"true\n{hog}\ntrue\n", code=1)
    assert (status["state"], [task["state"] for task in slurm.tasks()]) == ("oom", ["succeeded", "oom", "succeeded"])


@pytest.mark.parametrize("accounting", [True, False])
def test_states_are_true_after_slurm_has_forgotten(site, slurm, accounting):
    stubborn = ["--", "sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 300 & wait"]
    jobs = [slurm.json("run", "-d", *command) for command in (["--", "true"], ["--", "false"], stubborn, stubborn)]
    until(lambda: slurm("logs", jobs[2]["id"]).stdout and slurm("logs", jobs[3]["id"]).stdout)
    site.cluster.slurm("scancel", jobs[2]["native_id"])
    site.cluster.slurm("scancel", "--batch", "--signal=KILL", jobs[3]["native_id"])
    until(lambda: not site.slurm_jobs(states="PENDING,RUNNING,COMPLETING"))
    forget(site, accounting)
    for verdict in Path(site.root("s")).rglob("*.verdict"):
        verdict.unlink()
    expected = [{"succeeded"}, {"failed"}, {"cancelled"}, {"lost", "cancelled"}]
    until(
        lambda: all(slurm.status(job["id"])["state"] in states for job, states in zip(jobs, expected, strict=True)), 20
    )


def test_slurms_own_time_limit(site, slurm):
    job = slurm.json("run", "-d", "--", "sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 300 & wait")
    until(lambda: slurm("logs").stdout)
    site.reach_time_limit(job["native_id"])
    status = slurm.json("wait", code=1)
    assert (status["state"], status["tasks"]["succeeded"]) == ("timeout", 0)


def test_requeue_before_the_time_limit_is_bounded(site, slurm):
    script = 'trap "echo saved $GPUHOP_ATTEMPT ${#TOKEN}; exit 0" USR1; sleep 300 & wait'
    options = ["--requeue", "--max-requeues", "1", "-t", "5s", "--save-signal", "usr1", "--secret", "TOKEN"]
    client = slurm.popen("run", *options, "--", "sh", "-c", script, env={"TOKEN": "abc"})
    assert client.stdout.readline() == b"saved 0 3\n"
    until(lambda: slurm.status()["state"] == "queued")
    assert (client.communicate()[0], client.returncode) == (b"saved 1 3\n", 1)
    assert (slurm.status()["state"], "max-requeues" in slurm.status()["reason"]) == ("timeout", True)
    assert not list(Path(site.root("s")).rglob("*.secrets"))


def test_a_limit_that_comes_early_requeues_too(site, slurm):
    script = "trap 'exit 0' TERM; [ $GPUHOP_ATTEMPT = 1 ] && exit; echo ready; sleep 300 & wait"
    job = slurm.json("run", "-d", "--requeue", "-t", "1h", "--", "sh", "-c", script)
    until(lambda: slurm("logs").stdout)
    site.reach_time_limit(job["native_id"])
    assert (slurm.json("wait")["native_id"], slurm.tasks()[0]["attempts"]) == (job["native_id"], 2)


@pytest.mark.parametrize(
    "shape", [["--sbatch=--nodelist=n2"], ["--nodes", "2"], ["--nodes", "2", "--ranks-per-gpu", "1"]]
)
def test_a_sites_grace_time_is_used_to_save_and_the_job_returns(site, slurm, shape):
    # The save takes longer than the cluster's KillWait.
    script = "trap 'trap \"\" TERM; sleep 7; echo saved; exit 0' TERM; [ $GPUHOP_ATTEMPT = 1 ] && exit; echo ready; sleep 300 & wait"
    slurm.start("run", "--requeue", *shape, "--", "sh", "-c", script)
    members = 2 if "--nodes" in shape else 1
    until(
        lambda: (
            slurm("logs").stdout.count("ready") == members
            and site.cluster.slurm("squeue", "-hs").stdout.count("\n") > 1
        )
    )
    site.cluster.slurm("scontrol", "update", "PartitionName=gpu", "GraceTime=60")
    try:
        site.cluster.preempt("n2")
    finally:
        site.cluster.slurm("scontrol", "update", "PartitionName=gpu", "GraceTime=0")
    assert (slurm.json("wait")["state"], slurm.tasks()[0]["attempts"]) == ("succeeded", 2)
    assert slurm("logs", "--attempt", "0").stdout.count("saved") == members


def test_a_job_never_runs_without_its_secrets(site, slurm):
    job = slurm.json("run", "-d", "--requeue", "--sbatch=--hold", "--secret", "TOKEN", "--", "true", env={"TOKEN": "x"})
    site.drop_in("login", "squeue", f"#!/bin/sh\necho '{job['native_id']}|PREEMPTED|None|gpuhop-{job['id']}-1'")
    slurm.status()
    (site.cluster.bin("login") / "squeue").unlink()
    (secret,) = Path(job["folder"]).rglob("*.secrets")
    secret.unlink()
    site.cluster.slurm("scontrol", "release", job["native_id"])
    assert "secrets are gone" in slurm.json("wait", code=1)["reason"]


def test_a_result_that_shows_up_late_is_waited_for(slurm):
    starts = Path(slurm.json("run", "--", "true")["folder"], "starts")
    (starts / "0.1").rename(starts / "late")
    client = slurm.popen("wait")
    assert slurm.status()["state"] == "lost"
    (starts / "late").rename(starts / "0.1")
    assert client.wait() == 0


def test_gpus_asked_for_by_a_raw_flag_are_all_used(slurm):
    assert slurm("run", "--sbatch=--gres=gpu:4", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0,1,2,3\n"


def test_preemption_without_requeue(site, slurm):
    slurm.start("run", "--sbatch=--nodelist=n2", "--", "sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 300 & wait")
    until(lambda: slurm("logs").stdout)
    site.cluster.preempt("n2")
    assert slurm.json("wait", code=1)["state"] == "preempted"


def test_a_run_on_two_nodes_stops_whole(slurm):
    show = "echo $(hostname) $PET_NODE_RANK/$PET_NNODES $MASTER_ADDR $PET_NPROC_PER_NODE $CUDA_VISIBLE_DEVICES $ONCE"
    done = slurm("run", "--nodes", "2", "-g", "2", "--setup", "export ONCE=$(hostname)", "--", "sh", "-c", show)
    assert sorted(done.stdout.splitlines()) == ["n1 0/2 n1 2 0,1 n1", "n2 1/2 n1 2 0,1 n2"]
    assert slurm("logs", "--node", "1").stdout.startswith("n2 ")
    slurm("run", "--nodes", "2", "--", "sh", "-c", "[ $(hostname) = n2 ] && exit 5; sleep 300", code=5)
    done = slurm("run", "--nodes", "2", "--setup", "[ $(hostname) = n1 ] || ls /nope", "--", "echo", "ran", code=1)
    assert (done.stdout, "/nope" in done.stderr, "n2: setup failed" in done.stderr) == ("", True, True)


@pytest.mark.parametrize("image", [None, "sif_without_python"])
def test_ranks_are_spread_over_the_gpus(site, slurm, image):
    options = [
        "--nodes",
        "2",
        "-g",
        "2",
        "--ranks-per-gpu",
        "2",
        *(["--image", getattr(site.cluster, image)] if image else []),
    ]
    show = "echo $SLURM_PROCID $RANK/$WORLD_SIZE $(hostname) $CUDA_VISIBLE_DEVICES $A $(nproc) $OMP_NUM_THREADS"
    rows = sorted(
        line.split() for line in slurm("run", *options, "-e", "A=a", "--", "sh", "-c", show).stdout.splitlines()
    )
    assert [row[:5] for row in rows] == [[f"{r}", f"{r}/8", f"n{r // 4 + 1}", f"{r // 2 % 2}", "a"] for r in range(8)]
    assert all(row[5] == row[6] for row in rows)
    assert not list(site.cluster.tmp("n1").glob("gpuhop-ranks-*"))


def test_ranks_fail_whole_and_run_under_mps(site, slurm):
    slurm("run", "--ranks-per-gpu", "3", "--", "sh", "-c", "[ $RANK = 1 ] && exit 4; sleep 300", code=4)
    (site.shared / "computing").mkdir()
    (site.shared / "computing").chmod(0o777)
    slurm.gpus(4, computing=f"{site.shared}/computing")
    (site.shared / "gpus.json").write_text((slurm.folder / "gpus.json").read_text())
    state = f"import os; os.environ.update(FAKE_GPUS='{site.shared}/gpus.json', FAKE_MPS_LOG='{site.shared}/mps.log')"
    for program in (ROOT / "tests/support/fakes/bin").iterdir():
        site.drop_in("login", program.name, f"#!/usr/bin/python3\n{state}\n{program.read_text()}")
    job = slurm.start("run", "-g", "2", "--ranks-per-gpu", "2", "--mps", "--", "cuda-program", "300")
    until(lambda: slurm("logs").stdout.count("computing") == 4)
    assert sorted(
        collections.Counter(path.name.split("@")[1] for path in site.shared.glob("computing/*")).values()
    ) == [2, 2]
    slurm("cancel", job)
    events = [line.split()[0] for line in (site.shared / "mps.log").read_text().splitlines()]
    assert events == ["start"] * 2 + ["signal"] * 4 + ["quit"] * 2


def test_a_sweep_fills_two_nodes_and_outlives_one(site, slurm):
    line = f"echo $(hostname) $CUDA_VISIBLE_DEVICES $LAUNCHER_TSK_ID $LAUNCHER_NPROCS; until [ -e {site.shared}/go ]; do sleep 0.1; done\n"
    job = slurm.start("sweep", "--nodes", "2", "-g", "2", "-f", "-", input=line * 6)
    until(lambda: len(slurm.outputs()) == 4)
    assert sorted(slurm.outputs()) == [["n1 0 0 4"], ["n1 1 1 4"], ["n2 0 2 4"], ["n2 1 3 4"]]
    site.cluster.fail_node("n2")
    try:
        (site.shared / "go").touch()
        done = slurm("wait", job)
    finally:
        site.cluster.restore_node("n2")
    assert "node n2 is lost" in done.stderr
    assert [lines[0][:2] for lines in slurm.outputs()] == ["n1"] * 6


def test_when_the_first_node_fails_the_job_is_lost_and_resumes(site, slurm):
    job = slurm.start(
        "sweep", "--sbatch=--nodelist=n2", "-f", "-", input="true\necho up; [ $GPUHOP_ATTEMPT = 1 ] || sleep 300\n"
    )
    until(lambda: slurm.outputs())
    site.cluster.fail_node("n2")
    try:
        until(lambda: slurm.status()["state"] == "lost")
    finally:
        site.cluster.restore_node("n2")
    assert "node failed" in slurm.status()["reason"]
    slurm("resume", job)
    assert [task["attempts"] for task in slurm.tasks()] == [1, 2]


def test_shards_are_shown_as_one_and_only_unfinished_ones_resume(site, slurm):
    script = 'echo $SLURM_JOB_ID; [ {n} != 4 -o -n "$FIX" ]'
    status = slurm.json("sweep", "--jobs", "3", "-p", "n=0..8", "--", "sh", "-c", script, code=1)
    assert (status["tasks"]["succeeded"], status["reason"]) == (8, "1 of 9 tasks failed")
    assert len({lines[0] for lines in slurm.outputs()}) == 3
    assert slurm.json("resume", status["id"], "-e", "FIX=1")["tasks"]["succeeded"] == 9
    assert (len(site.slurm_jobs(status["id"])), len(slurm.json("ls"))) == (4, 1)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ('echo "Welcome to Stampede3"; echo "--> Verifying 1...OK"; /usr/bin/sbatch "$@"; echo ---', 0),
        (
            '/usr/bin/sbatch "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
            0,
        ),
        ('/usr/bin/sbatch "$@" >/dev/null; kill -9 $PPID', 0),
        ('echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1', 2),
        ("kill -9 $PPID", 2),
    ],
    ids=["banner", "timeout-after", "dropped-after", "timeout-before", "dropped-before"],
)
def test_an_unclear_answer_never_makes_two_jobs(site, slurm, answer, code):
    site.drop_in("login", "sbatch", f"#!/bin/sh\n{answer}\n")
    slurm("run", "-d", "--", "true", code=code)
    (site.cluster.bin("login") / "sbatch").unlink()
    job = slurm.status()["id"]
    if until(lambda: {"lost": "lost", "succeeded": "succeeded"}.get(slurm.status()["state"])) == "lost":
        assert code != 0
        slurm("resume", job)
    assert [row[0] for row in site.slurm_jobs(job)] == [slurm.status()["native_id"]]


CUTTER = """#!{python}
import os, subprocess, sys
if sys.argv[-1] != "sh":
    os.execv("/usr/bin/ssh", ["ssh", *sys.argv[1:]])
if os.path.exists("../cut"):
    sys.exit(255)
ssh = subprocess.Popen(["/usr/bin/ssh", *sys.argv[1:]], stdin=subprocess.PIPE, bufsize=0)
while data := os.read(0, 65536):
    is_the_step = b':{step}"' in data
    if is_the_step:
        open("../cut", "w").close()
    ssh.stdin.write(data[: 60 if is_the_step and not {delivered} else None])
    if is_the_step:
        ssh.stdin.close()
        break
os.close(0)
"""


@pytest.mark.parametrize(
    ("step", "delivered"),
    [("install_runner", True), ("create_job", True), ("write", False), ("submit", False), ("submit", True)],
)
def test_a_connection_that_drops_at_any_step_leaves_one_job_or_none(site, slurm, step, delivered):
    slurm.write("code.py", "pass")
    cutter = slurm.write("../bin/ssh", CUTTER.format(python=sys.executable, step=step, delivered=delivered))
    cutter.chmod(0o755)
    before = len(site.slurm_jobs())
    slurm("run", "-d", "--", "python3", "code.py", code=None)
    assert (slurm.folder / "cut").exists()
    cutter.unlink()
    jobs = slurm.json("ls", "--on", "s")
    assert len(jobs) == (step == "submit")
    for job in jobs:
        if slurm.json("wait", code=None)["state"] == "lost":
            slurm("resume", job["id"])
    assert len(site.slurm_jobs()) - before == len(jobs)


def test_with_the_controller_down_nothing_is_guessed(site, slurm):
    job = slurm.start("run", "--", "sh", "-c", f"echo ready; until [ -e {site.shared}/go ]; do sleep 0.1; done")
    until(lambda: slurm("logs").stdout)
    site.cluster.stop_controller()
    try:
        clients = [slurm.popen(*args) for args in (["status", "--json", job], ["run", "--", "true"], ["resume", job])]
        (status, _), (_, refusal), (_, not_resumed) = (client.communicate() for client in clients)
    finally:
        site.cluster.start_controller()
    assert json.loads(status)["state"] == "unknown"
    assert b"Unable to contact slurm controller" in refusal
    assert b"may still be running" in not_resumed
    (site.shared / "go").touch()
    assert [slurm.json("wait")["id"]] == [each["id"] for each in slurm.json("ls")] == [job]


def test_polling_is_polite_and_ls_asks_once(site, slurm):
    site.drop_in("login", "squeue", f'#!/bin/sh\necho >> {site.shared}/asked; exec /usr/bin/squeue "$@"')
    asked = site.shared / "asked"
    slurm("run", "--", "sleep", "8")
    assert len(asked.read_text()) <= 20  # The folder is read 80 times.
    for _ in range(3):
        slurm.start("run", "--sbatch=--hold", "--", "true")
    asked.write_text("")
    assert [job["state"] for job in slurm.json("ls")] == ["queued"] * 3 + ["succeeded"]
    assert asked.read_text() == "\n"


@pytest.fixture
def login_node(site):
    """The client on the cluster itself, with a home that the nodes see."""
    site.hop.env.update(SLURM_CONF=str(site.cluster.slurm_conf), GPUHOP_HOME=str(site.shared / "home"))
    site.hop.cwd = site.shared
    (site.hop.folder / "bin/nvidia-smi").unlink()
    site.hop.env.update(GPUHOP_CONFIG=str(site.shared / "config.toml"), HOME=str(site.shared))
    del site.hop.env["GPUHOP_LOCK_DIR"]
    (site.shared / "config.toml").write_text(
        f'[targets.local]\npython = "/usr/bin/python3"\n[targets.here]\nkind = "slurm"\npython = "/usr/bin/python3"\naccount = "root"\nroot = "{site.root("here")}"'
    )
    return site.hop


def test_from_a_login_node_or_another_job_nothing_leaks(login_node):
    (login_node.cwd / "project").mkdir()
    leaks = {
        "SLURM_JOB_ID": "999",
        "SLURM_MEM_PER_CPU": "7",
        "SLURM_CPU_BIND": "mask_cpu:0x8000",
        "SBATCH_PARTITION": "nope",
        "MINE": "1",
    }
    command = ["--nodes", "2", "--", "sh", "-c", "echo $SLURM_JOB_PARTITION$MINE"]
    assert login_node("run", "--on", "here", *command, env=leaks, cwd=login_node.cwd / "project").stdout == "gpu\ngpu\n"


def test_a_local_sweep_uses_every_node_of_its_allocation(login_node):
    sweep = [BIN / "gpuhop", "sweep", "-p", "n=0..7", "--", "sh", "-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES # {n}"]
    allocate = ["salloc", "--nodes=2", "--gres=gpu:2", "--ntasks-per-node=2"]
    subprocess.run([*allocate, *sweep], cwd=login_node.cwd, env=login_node.env, check=True, stdin=subprocess.DEVNULL)
    assert {lines[0] for lines in login_node.outputs()} == {"n1 0", "n1 1", "n2 0", "n2 1"}


def test_a_local_sweep_uses_every_gpu_of_nodes_that_got_different_numbers(login_node):
    show = "echo $(hostname) $CUDA_VISIBLE_DEVICES; sleep 1 # {n}"
    command = ["salloc", "--nodes=2", "--gpus=5", BIN / "gpuhop", "sweep", "-p", "n=0..14", "--", "sh", "-c", show]
    subprocess.run(command, cwd=login_node.cwd, env=login_node.env, check=True, stdin=subprocess.DEVNULL)
    assert len({lines[0] for lines in login_node.outputs()}) == 5


def test_stages_are_dependent_jobs(site):
    hop = site.add("stat", "login", prepare_on="debug")
    options = [
        "-g",
        "h100:4",
        "--prepare",
        "echo $SLURM_JOB_PARTITION-$CUDA_VISIBLE_DEVICES > data/f",
        "--data",
        "data",
    ]
    script = 'cat data/f; echo $SLURM_GPUS_ON_NODE; [ -z "$CRASH" ]'
    job = hop.start("run", *options, "--smoke", "1m", "--", "sh", "-c", script)
    until(lambda: [row[2] for row in site.slurm_jobs(job)] == ["COMPLETED"] * 3)
    assert (hop("logs").stdout, hop("logs", "--stage", "smoke").stdout) == ("debug-\n4\n", "debug-\n1\n")
    status = hop.json("run", *options, "--smoke", "1m", "--smoke-env", "CRASH=1", "--", "sh", "-c", script, code=1)
    assert status["reason"] == "its smoke stage failed: exit code 1"
    until(lambda: sorted(row[2] for row in site.slurm_jobs(status["id"])) == ["CANCELLED", "FAILED"])


def test_prepare_on_the_login_node(site):
    hop = site.add("stat", "login", prepare_on="login")
    done = hop("run", "--prepare", "echo ${SLURM_JOB_ID:-outside} > data/f", "--data", "data", "--", "cat", "data/f")
    assert done.stdout == "outside\n"
