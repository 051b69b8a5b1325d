import pytest

import shards
from gpuhop.backends import batch
from gpuhop.remote.jobdir.spec import Job, Settings
from gpuhop.remote.schedulers.base import NativeState, Phase, ScriptHeader
from gpuhop.remote.schedulers.login_node import SchedulerView
from gpuhop.remote.schedulers.slurm import SCHEDULER, allocation, discovery, script, states
from gpuhop.remote.system.errors import GpuhopError

JOB = Job("abc", "n", "run", 0.0, 1, {}, ".")
GIGABYTE = 1 << 30


def asked(site=None, **settings):
    directives, _ = script.request(JOB, Settings(**settings), site or {})
    usual = [("nodes", str(settings.get("nodes", 1))), ("no-requeue", None), ("comment", "n"), ("ntasks-per-node", "1")]
    assert "ntasks-per-node" in directives
    return {name: value for name, value in directives.items() if (name, value) not in usual}


def test_a_whole_script():
    settings = Settings(time=12600, sbatch=["--exclusive"])
    header = ScriptHeader("gpuhop-abc-1", "/a b/5%/abc", "/a b/5%/abc/submissions/1.0.log", "exec runner")
    assert script.render(JOB, settings, {"partition": "gpu"}, header).splitlines() == [
        "#!/usr/bin/env bash",
        "#SBATCH --job-name=gpuhop-abc-1",
        '#SBATCH --output="/a b/5%%/abc/submissions/1.0.log"',
        "#SBATCH --open-mode=append",
        '#SBATCH --chdir="/a b/5%/abc"',
        "#SBATCH --nodes=1",
        "#SBATCH --gres=gpu:1",
        "#SBATCH --time=3:30:00",
        "#SBATCH --partition=gpu",
        "#SBATCH --no-requeue",
        "#SBATCH --ntasks-per-node=1",
        "#SBATCH --comment=n",
        "#SBATCH --exclusive",
        "unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE",
        "exec runner",
    ]


@pytest.mark.parametrize(
    ("site", "settings", "expected"),
    [
        ({}, {"gpus": 0}, {}),
        ({}, {"gpus_per_task": 2}, {"gres": "gpu:2"}),
        ({"gpu_request": "none"}, {"gpus": 3}, {}),
        ({"gpu_request": "gpus"}, {"gpus": 2, "gpu_type": "a100"}, {"gpus": "a100:2"}),
        ({"gpu_request": "gpus"}, {"gpus": 2, "nodes": 2}, {"gpus-per-node": "2"}),
        ({"mem_request": "mem-per-gpu"}, {"gpus": 2, "mem": 3 * GIGABYTE}, {"gres": "gpu:2", "mem-per-gpu": "1536M"}),
        (
            {"mem_request": "mem-per-cpu"},
            {"gpus": 0, "cpus": 4, "mem": 8 * GIGABYTE},
            {"cpus-per-task": "4", "mem-per-cpu": "2G"},
        ),
        (
            {},
            {"gpus": 4, "ranks_per_gpu": 8, "cpus": 288},
            {"gres": "gpu:4", "ntasks-per-node": "32", "cpus-per-task": "9"},
        ),
        ({}, {"sbatch": ["--gres=tmp:10G"]}, {"gres": "gpu:1,tmp:10G"}),
        ({}, {"sbatch": ["-G", "2"]}, {"gpus": "2"}),
        ({"sbatch_args": ["-C", "a|b"]}, {"gpus": 0, "sbatch": ["--constr=ib"]}, {"constraint": "(a|b)&ib"}),
        ({"partition": "gpu"}, {"gpus": 0, "sbatch": ["-pdebug"]}, {"partition": "debug"}),
    ],
)
def test_requests(site, settings, expected):
    assert asked(site, **settings) == expected


@pytest.mark.parametrize(
    ("site", "settings", "words"),
    [
        ({}, {"time": 60, "sbatch": ["-t 5"]}, "clashes"),
        ({}, {"mem": GIGABYTE, "sbatch": ["--mem-per-cpu=1G"]}, "clashes"),
        ({}, {"sbatch": ["-N2"]}, "--nodes"),
        ({}, {"gpus": 1, "sbatch": ["--gres=gpu:2"]}, "both ask"),
        ({}, {"sbatch": ["--out=x"]}, "logs go"),
        ({}, {"sbatch": ["--comment=a\n#SBATCH -N9"]}, "line break"),
        ({}, {"sbatch": ["exclusive"]}, "not an sbatch flag"),
        ({"sbatch_args": ["--reservation=a"]}, {"sbatch": ["--reservation=b"]}, "twice"),
        ({"mem_request": "none"}, {"mem": GIGABYTE}, "is not supported"),
        ({"gpu_request": "none"}, {"gpus": 1, "gpu_type": "h100"}, "partition chooses"),
    ],
)
def test_refusals(site, settings, words):
    with pytest.raises(GpuhopError, match=words):
        asked(site, **settings)


def outcome_of(state, own=None, is_run=True, reason="None"):
    shard = shards.shard(own)
    native = state and states.parse_rows(f"7|{state}|{reason}|{shard.name}")[shard.name]
    return batch.outcome_of(SCHEDULER, shard, SchedulerView(native, "7"), is_run, outage=None)


@pytest.mark.parametrize(
    ("state", "own", "expected"),
    [
        ("COMPLETED", "failed", "failed"),
        ("COMPLETED", None, "lost"),
        ("OUT_OF_MEMORY", "succeeded", "oom"),
        ("TIMEOUT", "succeeded", "timeout"),
        ("PENDING", "preempted", "queued"),
        ("EXPEDITING", None, "queued"),
        ("SPECIAL_EXIT", "failed", "queued"),
        ("A_FUTURE_STATE", "succeeded", "running"),
        ("NODE_FAIL", None, "lost"),
        (None, "succeeded", "succeeded"),
    ],
)
def test_whose_word_counts(state, own, expected):
    assert outcome_of(state, own).state == expected


def test_a_fault_that_no_task_of_a_sweep_can_be_blamed_for_warns():
    verdict = outcome_of("OUT_OF_MEMORY", "succeeded", is_run=False)
    assert (verdict.state, "OUT_OF_MEMORY" in verdict.reason) == ("succeeded", True)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("QOSMaxGRESPerUser", "until other jobs end"),
        ("QOSMaxGRESPerJob", "never start"),
        ("QOSMaxWallDurationPerJobLimit", "never start"),
        ("AssocGrpBillingMinutes", "budget"),
        ("AssocGrpCPURunMinutesLimit", "until other jobs end"),
        ("ReqNodeNotAvail, Reserved for maintenance", "shorter -t"),
        ("SomethingNew", "SomethingNew"),
    ],
)
def test_waiting_in_plain_words(reason, words):
    assert words in outcome_of("PENDING", reason=reason).reason


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch.", "OUT_OF_MEMORY"),
        ("[2026-01-05T10:00:00.120] error: Detected 2 oom_kill events in StepId=7.batch.", "OUT_OF_MEMORY"),
        (
            "[2026-01-05T10:00:00.120] error: *** JOB 7 ON g1 CANCELLED AT 2026-01-05T10:00:00 DUE TO TIME LIMIT ***",
            "TIMEOUT",
        ),
        (
            "[2026-06-22T16:47:03.729] error: *** JOB 7 ON g1 CANCELLED AT 2026-06-22T16:47:03 DUE to SIGNAL Terminated ***",
            "CANCELLED",
        ),
        ("slurmstepd: error: *** JOB 7 ON g1 CANCELLED AT 2026-01-05T10:00:00 ***", "CANCELLED"),
    ],
)
def test_log_lines_of_old_and_new_releases(line, state):
    assert states.state_in_log(f"noise\n{line}\n") == state


def test_rows_among_noise():
    text = "CLUSTER: alps\n5|RUNNING|None|a|b\n7|CANCELLED by 1234|0:0|gpuhop-abc-1\n"
    assert states.parse_rows(text) == {"gpuhop-abc-1": NativeState("7", Phase.ENDED, "CANCELLED")}
    partitions = discovery.parse_partitions(
        "cpu*|infinite|(null)\ng|1:00:00|gpu:a100:4(S:0,1),shard:8\ng|1:00:00|gpu:2\n"
    )
    assert [(each.name, each.default, each.gpus) for each in partitions] == [
        ("cpu", True, []),
        ("g", False, ["a100:4", "2"]),
    ]


def test_the_gpus_of_each_node_are_read_from_a_jobs_details():
    details = """
   JOB_GRES=gpu:h100:8
     Nodes=n[1-2] CPU_IDs=0 Mem=1024 GRES=gpu:h100:2(IDX:0,3),gpu:a100:1(IDX:2),tmp(CNT:5)
     Nodes=n3 CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)
     Nodes=n4 CPU_IDs=0 Mem=0 GRES=
"""
    assert allocation.parse_gpus_by_node(details) == {"n1": 3, "n2": 3, "n3": 2, "n4": 0}


def test_the_cpus_that_are_advised_can_be_divided_among_the_ranks():
    assert batch._cpu_advice(JOB, Settings(gpus=1, ranks_per_gpu=3), 1)[0].endswith("--cpus 6")
