import collections
import os

import pytest

from harness import card, until, uuid

pytestmark = [pytest.mark.runner, pytest.mark.slow]

SHOW = "echo $CUDA_VISIBLE_DEVICES\n"
HOLD = "echo $CUDA_VISIBLE_DEVICES; until [ -e go ]; do sleep 0.02; done"


def handed_out(hop, *options, tasks=2, line=SHOW, env=None):
    hop("sweep", *options, "-f", "-", input=line * tasks, env=env)
    return [lines[0] for lines in hop.outputs()]


def test_no_gpu_runs_two_tasks_at_once(hop):
    hop.gpus(4)
    line = "mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.05 && rmdir gpu$CUDA_VISIBLE_DEVICES && " + SHOW
    assert set(handed_out(hop, tasks=20, line=line)) == {"0", "1", "2", "3"}


@pytest.mark.parametrize("pool", ["3,1", f"{uuid(2)},GPU-1aaa", "MIG-aa-bb,MIG-GPU-cc/1/0"])
@pytest.mark.parametrize("has_smi", [True, False])
def test_an_inherited_pool_is_handed_on_as_it_is(hop, pool, has_smi):
    hop.gpus(4)
    if not has_smi:
        (hop.folder / "bin/nvidia-smi").unlink()
    assert handed_out(hop, env={"CUDA_VISIBLE_DEVICES": pool}) == pool.split(",")


def test_listed_gpus_are_numbered_in_bus_order_and_mig_slices_are_found(hop):
    hop.gpus([card(0, mig=["MIG-a", "MIG-b"]), card(1)])
    line = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER\n"
    assert handed_out(hop, tasks=3, line=line) == ["MIG-a PCI_BUS_ID", "MIG-b PCI_BUS_ID", "1 PCI_BUS_ID"]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, ["2//0", "3//0"]),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, ["/2/2", "/3/3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "1,2"}, ["5/0/0", "6/0/0"]),
    ],
)
def test_amd_filters_stack(hop, env, expected):
    line = "echo $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES\n"
    assert handed_out(hop, line=line, env=env) == expected


def test_layouts(hop):
    hop.gpus(4)
    assert collections.Counter(handed_out(hop, "--per-gpu", "3", tasks=8)) == dict.fromkeys("0123", 2)
    line = "echo $CUDA_VISIBLE_DEVICES $PET_NPROC_PER_NODE\n"
    assert handed_out(hop, "--gpus-per-task", "2", line=line) == ["0,1 2", "2,3 2"]
    assert set(handed_out(hop, "-g", "2", tasks=8)) == {"0", "1"}
    assert handed_out(hop, "--slots", "2", line="echo x$CUDA_VISIBLE_DEVICES\n") == ["x", "x"]
    for options, expected in (([], "0\n"), (["-g", "3"], "0,1,2\n"), (["-g", "0"], "\n")):
        assert hop("run", *options, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == expected


def test_gpu_types(hop):
    hop.gpus([card(0, name="NVIDIA A100-PCIE-40GB"), card(1), card(2, name="NVIDIA A10")])
    assert hop("run", "-g", "a10:1", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "2\n"
    assert hop("run", "-g", "a100-sxm:1", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    assert "ambiguous" in hop.refused("run", "-g", "a100:1", "--", "true")
    assert "NVIDIA A10" in hop.refused("run", "-g", "h100:1", "--", "true")


def test_impossible_requests_are_refused(hop):
    sweep = ["-p", "n=1", "--", "echo", "{n}"]
    assert "has none" in hop.refused("run", "-g", "1", "--", "true")
    assert "--slots" in hop.refused("sweep", "--per-gpu", "2", *sweep)
    hop.gpus(4)
    assert "offers 4" in hop.refused("run", "-g", "5", "--", "true")
    assert "offers 2" in hop.refused("run", "-g", "3", "--", "true", env={"CUDA_VISIBLE_DEVICES": "0,2,-1,1"})
    assert "names none" in hop.refused("run", "-g", "1", "--", "true", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "multiple" in hop.refused("sweep", "-g", "3", "--gpus-per-task", "2", *sweep)


def test_a_broken_driver_is_an_error(hop):
    hop.gpus(1, broken=["Failed to initialize NVML: Driver/library version mismatch", 18])
    assert "version mismatch" in hop.refused("run", "--", "true")
    hop("run", "-g", "0", "--", "true")


def test_later_jobs_queue_say_why_and_start_in_order(hop):
    hop.gpus(1)
    first = hop.start("run", "--", "bash", "-c", HOLD)
    spellings = [{}, {"CUDA_VISIBLE_DEVICES": uuid(0)}, {"CUDA_VISIBLE_DEVICES": "0"}]
    later = [
        hop.json("run", "-d", "--", "bash", "-c", f"echo {n} >> order", env=env) for n, env in enumerate(spellings)
    ]
    assert all(status["state"] == "queued" and first in status["reason"] for status in later)
    assert "--snapshot" in hop("run", "-d", "--", "true").stderr
    assert hop.json("cancel", "true")["state"] == "cancelled"
    hop.write("go", "")
    for status in later:
        hop("wait", status["id"])
    assert hop.lines("order") == ["0", "1", "2"]


def test_a_claim_outlasts_a_killed_runner(hop):
    hop.gpus(1)
    hop.kill_runner(hop.start("run", "--", "bash", "-c", HOLD))
    assert hop.json("run", "-d", "--", "true")["state"] == "queued"
    hop.write("go", "")
    hop("wait")


def test_claims_are_per_allocation_and_jobs_can_nest(hop):
    hop.gpus(1)
    hop.start("run", "--", "bash", "-c", HOLD, env={"SLURM_JOB_ID": "1"})
    assert (
        hop("run", "--", "gpuhop", "run", "--", "echo", "inner", env={"SLURM_JOB_ID": "2"}).stdout.count("inner") == 1
    )


def test_a_busy_gpu_is_passed_over_until_it_is_free(hop):
    apps = [
        {"gpu_uuid": uuid(0), "pid": 4242, "process_name": "/opt/conda/bin/python"},
        {"gpu_uuid": uuid(1), "pid": 77, "process_name": "/usr/libexec/gnome-remote-desktop-daemon"},
    ]
    hop.gpus(2, apps=apps)
    assert set(handed_out(hop, "--share")) == {"0", "1"}
    hop.write("jobs", f"{HOLD}\n{SHOW}")
    assert "GPU 0 is in use by python (pid 4242)" in hop("sweep", "-d", "-f", "jobs").stderr
    assert hop.status()["tasks"]["pending"] == 1
    hop.gpus(2)
    until(lambda: hop.status()["tasks"]["succeeded"])
    assert hop.outputs() == [["1"], ["0"]]


def test_a_sweep_gives_up_the_gpus_that_it_no_longer_needs(hop):
    hop.gpus(2)
    hop.write("jobs", f"{HOLD}\ntrue\n")
    sweep = hop.start("sweep", "-f", "jobs")
    assert hop("run", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    assert hop.status(sweep)["state"] == "running"


def test_a_slot_is_taken_until_the_whole_group_is_gone(hop):
    hop.gpus(1)
    hop("sweep", "-f", "-", input="(sleep 0.5; touch finished) &\ntest -e finished\n")


def test_sharing_without_mps_is_explained_or_refused(hop):
    sweep = ["sweep", "--per-gpu", "2", "-p", "n=1", "--", "echo", "{n}"]
    hop.gpus(1)
    assert "take turns" in hop(*sweep).stderr
    hop.gpus([card(0, compute_mode="Exclusive_Process")])
    assert "--mps" in hop.refused(*sweep)
    hop("sweep", "--mps", *sweep[1:])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_tasks_are_bound_to_the_cores_near_their_gpu(hop):
    low, high = sorted(os.sched_getaffinity(0))[:2]
    hop.gpus([card(0, cores=str(high)), card(1, cores=str(low))])
    line = "python -c 'import os; print(sorted(os.sched_getaffinity(0)), os.getenv(\"OMP_NUM_THREADS\"))'\n"
    assert handed_out(hop, line=line) == [f"[{high}] 1", f"[{low}] 1"]
    assert handed_out(hop, line=line, env={"OMP_NUM_THREADS": "7"}) == [f"[{high}] 7", f"[{low}] 7"]
    assert handed_out(hop, "--no-bind", line=line) == [f"{sorted(os.sched_getaffinity(0))} None"] * 2


def test_gb10_with_its_unknown_answers(hop):
    hop.gpus([card(0, name="NVIDIA GB10", compute_mode="[N/A]")])
    assert handed_out(hop, "--per-gpu", "2") == ["0", "0"]
