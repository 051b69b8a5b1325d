"""Batch scripts under the real `sbatch`, and under `gpuhop sbatch` from a client over SSH."""

import re
from pathlib import Path

import pytest

import sbatch_oracle
from harness import until

pytestmark = pytest.mark.cluster

ARRAY = """#!/bin/bash
#SBATCH --job-name=seeds
#SBATCH --array=1,4-7:3%2          # three seeds
#SBATCH --gres gpu:1
#SBATCH -t 0-00:05 --mem=200M
#SBATCH -o logs/%x_%a.out
#SBATCH -e logs/%x_%a.err

cd $SLURM_SUBMIT_DIR
SEED=$(sed -n "${SLURM_ARRAY_TASK_ID}p" seeds.txt)
srun python3 -c "print('$1', $SEED * 2)"
echo $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP $SLURM_JOB_NAME >&2
"""
SEEDS = "".join(f"{n}0\n" for n in range(1, 8))
RESULTS = {f"seeds_{n}.out": f"twice {n * 20}\n" for n in (1, 4, 7)} | {
    f"seeds_{n}.err": "3 1 7 3 seeds\n" for n in (1, 4, 7)
}


@pytest.fixture
def slurm(site):
    return site.add("s", "login")


def write_all(hop, files):
    for name, text in files.items():
        hop.write(name, text)


def logs_in(folder):
    return {path.name: path.read_text() for path in (folder / "logs").iterdir()}


def fetched(hop, status):
    return logs_in(hop.cwd / "gpuhop-out" / status["id"])


@pytest.mark.parametrize("which", ["site", "awkward_site"])
def test_directives_are_read_as_slurm_reads_them(request, which):
    site, wrong, accepted = request.getfixturevalue(which), {}, 0
    for seed in range(150):
        path = site.shared / f"{seed}.sbatch"
        path.write_text(sbatch_oracle.generate(f"{which}{seed}"))
        if found := sbatch_oracle.differences(site.cluster, path):
            wrong[path.read_text()] = found
        accepted += path.with_suffix(".submitted").exists()
    assert (wrong, 75 < accepted < 145) == ({}, True)


def test_an_array_is_one_native_array_with_the_same_results(site, slurm):
    files = {"job.sbatch": ARRAY, "seeds.txt": SEEDS}
    folder, by_hand = site.real_sbatch(files, "twice")
    write_all(slurm, files)
    status = slurm.json("sbatch", "job.sbatch", "twice")
    site.wait_for(by_hand)
    assert fetched(slurm, status) == logs_in(folder) == RESULTS
    elements = sorted(row[:2] for row in site.slurm_jobs(status["id"]))
    assert elements == [[f"{status['native_id']}_{n}", f"gpuhop-{status['id']}-1"] for n in (1, 4, 7)]
    assert "ArrayTaskThrottle=2" in site.cluster.slurm("scontrol", "show", "job", status["native_id"]).stdout


@pytest.mark.parametrize("place", ["packed", "image", "ssh", "kubernetes"])
def test_the_array_gives_the_same_elsewhere(request, hop, place):
    options = []
    if place == "kubernetes":
        request.getfixturevalue("pods").target()
    else:
        site = request.getfixturevalue("site")
        site.add("there", "gpubox" if place == "ssh" else "login")
        options = {"packed": ["--per-gpu", 4], "image": ["--image", site.cluster.sif], "ssh": ["-g", 0]}[place]
    write_all(hop, {"job.sbatch": ARRAY, "seeds.txt": SEEDS})
    status = hop.json("sbatch", *options, "job.sbatch", "twice")
    assert fetched(hop, status) == RESULTS
    if place == "packed":
        assert len(site.slurm_jobs(status["id"])) == 1
        shown = site.cluster.slurm("scontrol", "show", "job", status["native_id"]).stdout
        assert all(words in shown for words in ("TimeLimit=00:12:00", "mem=400M", "cpu=2"))


def test_the_variables_are_slurms_own(awkward_site):
    text = """#!/bin/bash
#SBATCH -J 'a name' -N 2 --ntasks-per-node=2 -c 2 --gpus-per-node=h100:2 --mem-per-cpu=100M -t 2 -o logs/env
#SBATCH --hint=nomultithread --export=ALL,A=b
module load tools && site-tool
env | grep -E '^(SLURM|SBATCH|SRUN|CUDA|MASTER|PET_|OMP|LAUNCHER|A=)' | sort
srun sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $TOOLS' | sort
"""
    site, hop = awkward_site, awkward_site.add("s", "login")
    folder, by_hand = site.real_sbatch({"job.sbatch": text})
    site.wait_for(by_hand)
    hop.write("job.sbatch", text)
    status = hop.json("sbatch", "job.sbatch")
    differs = re.compile(r"(SLURM_(JOB_?ID|TASK_PID|JOB_START_TIME|JOB_END_TIME|SUBMIT_DIR))=.*")
    ours, theirs = (differs.sub(r"\1", logs["env"]).splitlines() for logs in (fetched(hop, status), logs_in(folder)))
    assert ours == theirs
    assert (ours[0], ours[-1]) == ("from a module", "3 n2 0,1 loaded")


REQUEUE = """#!/bin/bash
#SBATCH --time=1 --requeue --open-mode=append --output=logs/run
#SBATCH --signal={signal}@59
{command}
"""
TRAIN = """
save() { echo saved; echo 5 > step; scontrol requeue $SLURM_JOB_ID; exit 0; }
trap save USR1
echo "run ${SLURM_RESTART_COUNT:-0} from $(cat step 2>/dev/null)"
[ -e step ] || { sleep 300 & wait; }
"""


def test_a_script_traps_its_signal_and_requeues_itself(site, slurm, hook):
    files = {"job.sbatch": REQUEUE.format(signal="B:USR1", command=". ./train.sh"), "train.sh": TRAIN}
    folder, by_hand = site.real_sbatch(files)
    write_all(slurm, files | {"step.sbatch": REQUEUE.format(signal="SIGUSR1", command="srun bash train.sh")})
    jobs = [slurm.start("sbatch", "--notify", hook.url, name) for name in ("job.sbatch", "step.sbatch")]
    site.wait_for(by_hand)

    def own_lines(logs):
        return [line for line in logs["run"].splitlines() if not re.match(r"slurmstepd|srun", line)]

    for job in jobs:
        status = slurm.json("wait", job)
        assert (
            own_lines(fetched(slurm, status)) == own_lines(logs_in(folder)) == ["run 0 from ", "saved", "run 1 from 5"]
        )
    assert [post["state"] for post in hook.posts] == ["succeeded", "succeeded"]


def test_elements_fail_time_out_and_are_resumed_one_by_one(site, slurm):
    text = '#!/bin/sh\n#SBATCH -a 3,5,8 -t 9\necho of $SLURM_ARRAY_TASK_COUNT\n[ "$FIX" ] || case $SLURM_ARRAY_TASK_ID in 5) nope;; 8) sleep 60;; esac'
    slurm.write("job.sbatch", text)
    job = slurm.json("sbatch", "-t", "3s", "--secret", "TOKEN", "job.sbatch", code=1, env={"TOKEN": "x"})
    assert [task["state"] for task in slurm.tasks()] == ["succeeded", "failed", "timeout"]
    assert sorted(group["cause"] for group in slurm.json("why")["groups"]) == ["bad-command", "time-limit"]
    assert list(Path(job["folder"]).rglob("*.secrets")) == []
    carried = slurm.json("sbatch", "--from", job["id"], "--unfinished", "-e", "FIX=1", "job.sbatch")
    assert sorted(row[0].partition("_")[2] for row in site.slurm_jobs(carried["id"])) == ["5", "8"]
    assert slurm.json("resume", job["id"], "-e", "FIX=1", "-t", "1m", env={"TOKEN": "x"})["state"] == "succeeded"
    assert ([task["attempts"] for task in slurm.tasks(job["id"])], slurm.outputs(job["id"])) == (
        [1, 2, 2],
        [["of 3"]] * 3,
    )


def test_a_cancel_lets_a_steps_tasks_save_and_withdraws_the_elements_that_wait(site, slurm):
    slurm.write("rank.sh", "trap 'sleep 0.5; echo saved; exit 0' TERM; echo ready; sleep 300 & wait")
    slurm.write("job.sbatch", "#!/bin/bash\n#SBATCH -a 0-300%1 -n 2\nsrun bash rank.sh")
    job = slurm.start("sbatch", "job.sbatch")
    until(lambda: slurm("logs").stdout.count("ready") == 2)
    assert slurm.json("cancel", job)["state"] == "cancelled"
    assert slurm("logs").stdout.count("saved") == 2
    assert site.slurm_jobs(job, "PENDING,RUNNING") == []


def test_singleton_goes_by_the_scripts_name(site, slurm):
    slurm.write("job.sbatch", "#!/bin/sh\n#SBATCH -J one -d singleton\n")
    first = slurm.json("sbatch", "-d", "--sbatch=--hold", "job.sbatch")
    second = slurm.start("sbatch", "--sbatch=--array=0-1", "--jobs", 2, "job.sbatch")
    waits = [site.cluster.slurm("squeue", "-h", "-j", row[0], "-o", "%E").stdout for row in site.slurm_jobs(second)]
    assert waits == [f"afterany:{first['native_id']}(unfulfilled)\n"] * 2


def test_a_signal_by_hand_reaches_the_script_and_is_no_timeout(site, slurm):
    text = "#!/bin/bash\n#SBATCH -t 9 --signal=B:USR1@9\ntrap 'exit 0' USR1; echo ready; sleep 300 & wait"
    slurm.write("job.sbatch", text)
    job = slurm.json("sbatch", "-d", "job.sbatch")
    until(lambda: slurm("logs").stdout)
    site.cluster.slurm("scancel", "--batch", "--signal=USR1", job["native_id"])
    assert ("counts as unfinished" in slurm("wait", code=1).stderr, slurm.status()["state"]) == (True, "failed")
