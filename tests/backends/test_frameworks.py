"""Unchanged scripts of the real frameworks, on the real Slurm. They compute on CPUs."""

import sysconfig
from pathlib import Path

import pytest

from harness import until
from sites import WHEELS, use_runtime
from training import add_script, assert_one_group, results

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

TWO_NODES = ["--nodes", 2, "--mem", "6G"]
TWO_ON_EACH = ["n1", "n1", "n2", "n2"]


@pytest.fixture
def packages(site):
    """Return the options that give a job this environment's packages and launchers."""
    return ["--setup", site.packages()]


@pytest.fixture
def slurm(site):
    return site.add("s", "login")


@pytest.mark.timeout(400)  # pip compiles all of PyTorch.
def test_a_project_with_requirements_trains_on_both_nodes_and_its_second_run_builds_nothing(site, slurm):
    add_script(slurm, "lightning_train.py")
    slurm.write("requirements.txt", f"--no-index\n--find-links {site.readable(WHEELS)}\nlightning\n")
    command = ["run", *TWO_NODES, "-g", 2, "--python-env", "requirements.txt", "--", "python", "train.py", "devices=2"]
    first = slurm(*command)
    assert not any(seen["handles_usr1"] for seen in assert_one_group(first.stdout, TWO_ON_EACH))
    assert ("on login, from requirements.txt" in first.stderr, first.stderr.count("building the")) == (True, 1)
    second = slurm(*command[:-2], "-c", "import lightning")
    assert ("building" in second.stderr, "stage" in second.stderr) == (False, False)


@pytest.mark.parametrize("runtime", [None, "pyxis"])
def test_lightning_starts_its_own_processes(site, packages, runtime):
    options = ["--cpus", 4]
    if runtime:  # The image lacks the libraries that PyTorch's wheel takes from the system.
        options = use_runtime(site, runtime)[1] + ["--mount", site.cluster.shared]
        options += [
            "--mount",
            f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}:/hostlib",
            "-e",
            "LD_LIBRARY_PATH=/hostlib",
        ]
    else:
        site.add("s", "login")
    add_script(site.hop, "lightning_train.py")
    options += ["--sbatch=--nodelist=n1", "-g", 2, "--mem", "6G", *packages]
    done = site.hop("run", *options, "--", "python3", "train.py", "devices=2")
    assert not any(seen["handles_usr1"] for seen in assert_one_group(done.stdout, ["n1", "n1"]))


def test_lightning_joins_ranks_that_each_see_one_gpu(slurm, packages):
    add_script(slurm, "lightning_train.py")
    done = slurm("run", *TWO_NODES, "--ranks-per-gpu", 1, *packages, "--", "python3", "train.py")
    assert not any(seen["handles_usr1"] for seen in assert_one_group(done.stdout, ["n1", "n2"]))


def test_lightning_tasks_of_a_sweep_stand_alone(slurm, packages):
    add_script(slurm, "lightning_train.py")
    slurm.write("hpc_ckpt_1.ckpt", "what Lightning saves for a Slurm job that it requeues")
    command = ["-p", "n=1,2", "--", "python3", "train.py", "limit_train_batches={n}"]
    status = slurm.json("sweep", "--cpus", 2, "--mem", "6G", *packages, *command)
    seen = results(slurm("logs").stdout)
    assert [(each["resumed_from"], each["handles_usr1"]) for each in seen] == [(None, False)] * 2
    assert sorted(path.name for path in Path(status["folder"]).glob("code/lightning_logs/*")) == [
        "version_0",
        "version_1",
    ]


@pytest.mark.parametrize(
    ("options", "launcher", "hosts"),
    [
        (["--nodes", 2, "-g", 2], ["accelerate", "launch"], TWO_ON_EACH),
        (["--nodes", 2, "-g", 1], ["accelerate", "launch"], ["n1", "n2"]),
        (["--sbatch=--nodelist=n1", "-g", 2], ["accelerate", "launch"], ["n1", "n1"]),
        (["--nodes", 2, "-g", 1], ["torchrun"], ["n1", "n2"]),
        (["--nodes", 2, "-g", 2, "--ranks-per-gpu", 1], ["python3"], TWO_ON_EACH),
    ],
    ids=["accelerate-2x2", "accelerate-2x1", "accelerate-1x2", "torchrun", "ranks"],
)
def test_the_hugging_face_trainer_counts_every_rank(slurm, packages, options, launcher, hosts):
    add_script(slurm, "hf_train.py")
    assert_one_group(slurm("run", *options, "--mem", "6G", *packages, "--", *launcher, "train.py").stdout, hosts)


@pytest.mark.parametrize(
    ("options", "hosts", "gpus"),
    [(["-g", 2], ["n1", "n2"], "0,1"), (["-g", 2, "--ranks-per-gpu", 1], TWO_ON_EACH, "0")],
)
def test_jax_finds_one_coordinator_and_all_of_its_gpus(slurm, packages, options, hosts, gpus):
    add_script(slurm, "jax_train.py")
    done = slurm("run", *TWO_NODES, *options, *packages, "--", "python3", "train.py")
    assert {seen["gpus"] for seen in assert_one_group(done.stdout, hosts)} == {gpus}


@pytest.mark.parametrize(
    ("runtime", "has_python"), [(None, True), ("apptainer", True), ("apptainer", False), ("pyxis", True)]
)
def test_a_run_on_two_nodes_is_one_step(site, runtime, has_python):
    image = use_runtime(site, runtime, has_python)[1] if runtime else []
    if not runtime:
        site.add("s", "login")
    names = ["STEP_ID", "STEP_NUM_NODES", "NODEID", "PROCID", "NNODES", "NTASKS", "JOB_ID"]
    show = "echo seen " + " ".join(f"$SLURM_{name}" for name in names) + " $NODE_RANK [$RANK$LOCAL_RANK] ${#LONG}"
    done = site.hop("run", "--nodes", 2, *image, "-e", "LONG=" + "é" * 3000, "-e", "LANG=C", "--", "bash", "-c", show)
    rows = sorted(line.split()[1:] for line in done.stdout.splitlines() if line.startswith("seen"))
    step, job = rows[0][0], site.hop.status()["native_id"]
    assert rows == [[step, "2", node, node, "2", "2", job, node, "[]", "6000"] for node in "01"]


def test_a_run_fails_and_stops_whole_when_one_agent_dies(site, slurm):
    script = "trap 'echo saved; exit' TERM; echo $(hostname) $PPID; sleep 300 & wait"
    job = slurm.start("run", "--nodes", 2, "--", "sh", "-c", script)
    until(lambda: slurm("logs").stdout.count("\n") == 2)
    agent = dict(line.split() for line in slurm("logs").stdout.splitlines())["n2"]
    slurm("shell", job, "--node", 1, "--", "kill", "-9", agent, code=None)
    assert "on n2 were lost" in slurm.json("wait", job, code=1)["reason"]
    assert "saved" in slurm("logs", "--node", 0).stdout


def test_a_run_fails_when_one_node_cannot_start_its_container(site):
    _, image = use_runtime(site, "pyxis")
    site.drop_in(
        "login",
        "apptainer",
        '#!/bin/sh\n[ $(hostname) = n1 ] || { echo no space >&2; exit 1; }\nexec /usr/local/bin/apptainer "$@"\n',
    )
    assert site.hop.json("run", "--nodes", 2, *image, "--", "true", code=1, timeout=100)["state"] == "failed"


def test_a_command_that_runs_srun_itself_keeps_what_slurm_says(slurm):
    assert slurm("run", "--", "printenv", "SLURM_JOB_NAME").stdout == "bash\n"
    assert slurm("run", "-e", "SLURM_JOB_NAME=mine", "--", "printenv", "SLURM_JOB_NAME").stdout == "mine\n"
    assert slurm("run", "--", "srun", "printenv", "SLURM_JOB_NAME").stdout.startswith("gpuhop-")


def test_pyxis_ranks_get_the_container_that_setup_changed(site):
    _, image = use_runtime(site, "pyxis")
    site.drop_in("login", "enroot", '#!/bin/sh\n[ "$1 $2" = "remove --force" ] && rm -r "/tmp/enroot/$3"\n')
    options = ["--nodes", 2, "-g", 2, "--ranks-per-gpu", 1, *image, "--setup", "echo installed >/root/package"]
    done = site.hop(
        "run", *options, "--", "sh", "-c", "echo $(cat /root/package) $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    )
    rows = sorted(line for line in done.stdout.splitlines() if not line.startswith("pyxis:"))
    assert rows == [f"installed {rank} 0 {rank % 2}" for rank in range(4)]
    assert [list(site.cluster.tmp(node).glob("enroot/*")) for node in ("n1", "n2")] == [[], []]


TORCHRUN_SCRIPT = """#!/bin/bash
#SBATCH --job-name=multinode --nodes=2 --ntasks-per-node=1
#SBATCH --gres=gpu:2 --mem=6G --time=10:00
#SBATCH --output=logs/%x.out --error=logs/%x.err
source ./activate
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE --rdzv_id $SLURM_JOB_ID \\
    --rdzv_backend c10d --rdzv_endpoint $head:$((20000 + SLURM_JOB_ID % 1000 + RANDOM % 9000)) sum.py
"""
SUM = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
os.write(1, f"{os.environ['SLURMD_NODENAME']} {os.environ['LOCAL_RANK']} {int(total)}\\n".encode())
dist.destroy_process_group()
"""


def test_a_two_node_torchrun_script_gives_what_sbatch_gives(site, slurm, packages):
    files = {"job.sbatch": TORCHRUN_SCRIPT, "sum.py": SUM, "activate": packages[1]}
    folder, by_hand = site.real_sbatch(files)
    for name, text in files.items():
        slurm.write(name, text)
    job = slurm.json("sbatch", "job.sbatch")["id"]
    site.wait_for(by_hand)
    ours, theirs = (sorted(slurm.lines(f"{top}/logs/multinode.out")) for top in (f"gpuhop-out/{job}", folder))
    assert ours == theirs == ["n1 0 10", "n1 1 10", "n2 0 10", "n2 1 10"]
