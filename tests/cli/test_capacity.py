"""`gpus` on this machine, and the reading of what schedulers print."""

import getpass
import json
import os
import signal

import pytest

from gpuhop.backends.kubernetes import capacity as kubernetes
from gpuhop.backends.runai import capacity as runai
from gpuhop.remote.gpus import capacity
from gpuhop.remote.schedulers.slurm import capacity as slurm_capacity
from harness import Terminal, card, is_alive, until, uuid


def counts(gpus):
    return [(each["type"], each["free"], each["total"]) for each in gpus]


def hanging_cluster(hop):
    kubectl = hop.write("../bin/kubectl", f"#!/bin/sh\necho $$ > {hop.cwd}/pid\nexec sleep 300\n")
    kubectl.chmod(0o755)
    hop.config.write_text('[targets.stuck]\nkind = "kubernetes"\n')


def test_a_box_with_jobs_strangers_and_a_quota(hop):
    cards = [card(0), card(1), card(2), card(3, name="NVIDIA L4"), card(4, name="NVIDIA L4", mig=["MIG-a", "MIG-b"])]
    hop.gpus(cards, apps=[{"gpu_uuid": uuid(1), "pid": os.getpid(), "process_name": "/usr/bin/blender"}])
    job = hop.start("run", "-g", "a100:1", "--", "sleep", "300")
    hop.start("run", "-g", "a100:2", "--", "true")
    hop.config.write_text('[targets.local]\nquota = "echo 9G of 10G; exit 1"\n')
    (found,) = hop.json("gpus")
    assert counts(found["gpus"]) == [
        ("NVIDIA A100-SXM4-80GB", 1, 3),
        ("NVIDIA L4", 1, 1),
        ("NVIDIA L4 1g.5gb", None, 2),
    ]
    assert (found["waiting"], found["quota"]) == (1, "9G of 10G\n(exit code 1)")
    said = hop("gpus", "--on", "local").stdout
    assert f"GPU 0 is held by gpuhop job {job}" in said
    assert f"{getpass.getuser()}: GPU 1 is in use by blender" in said
    assert "local: quota\n  9G of 10G" in said


def test_what_hangs_is_a_row_and_leaves_no_process(hop):
    hanging_cluster(hop)
    hop.config.write_text(hop.config.read_text() + '[targets.local]\nquota = "sleep 300"\n')
    hop.gpus(2)
    local, stuck = hop.json("gpus", "--timeout", "4")
    assert (local["gpus"][0]["free"], local["notes"]) == (2, ["the quota is unknown: no answer in 4s"])
    assert (stuck["error"], stuck["gpus"]) == ("no answer in 4s", [])
    until(lambda: not is_alive(hop.lines("pid")[0]))


def test_a_terminal_shows_and_refreshes_rows_while_another_target_hangs(hop):
    hanging_cluster(hop)
    terminal = Terminal(hop, "gpus", "--watch", "--every", "0.2", "--timeout", "5m")
    terminal.expect("none")
    hop.gpus([card(0, name="NVIDIA L4")])
    terminal.expect("NVIDIA L4")
    assert "asking..." in terminal.screen
    until(lambda: hop.lines("pid"))
    terminal.type("\x03")
    assert terminal.process.wait() == 128 + signal.SIGINT
    until(lambda: not is_alive(hop.lines("pid")[0]))


def test_watching_through_a_pipe_and_mistakes(hop):
    with hop.popen("gpus", "--watch", "--every", "0.1", "--json") as watcher:
        assert [json.loads(watcher.stdout.readline())[0]["gpus"] for _ in range(2)] == [[], []]
        watcher.kill()
    assert "no target 'locl'" in hop.refused("gpus", "--on", "locl")
    assert "--watch" in hop.refused("gpus", "--every", "5")
    assert "more than zero" in hop.refused("gpus", "--timeout", "0")
    hop.gpus(1, broken=["Driver/library version mismatch", 18])
    assert "version mismatch" in hop("gpus", code=1).stdout


@pytest.mark.parametrize(
    ("gres", "used", "state", "expected"),
    [
        ("gpu:a100:4(S:0-1)", "gpu:a100:3(IDX:0,2-3)", "mixed", [("a100", 1, 4)]),
        ("gpu:8", "gpu:(null):2(IDX:0-1)", "mixed-", [(None, 6, 8)]),
        ("gpu:t4:2", "gpu:0", "idle+cloud+powered_down", [("t4", 2, 2)]),
        ("gpu:2080:1,gpu:1g.5gb:7", "gpu:2080:1(IDX:0),gpu:1g.5gb:0", "mixed", [("2080", 0, 1), ("1g.5gb", 7, 7)]),
        ("gpu:a:1,gpu:b:1", "gpu:1", "mixed", [("a", None, 1), ("b", None, 1)]),
        ("gpu:l4:2,shard:l4:8", "gpu:l4:0(IDX:N/A),shard:l4:1(1/4,0/4)", "mixed", [("l4", None, 2)]),
        *(("gpu:4", "gpu:0", state, [(None, 0, 4)]) for state in ("idle*", "mixed+reserved", "down~", "draining")),
        ("(null)", "gpu:0", "idle", []),
    ],
)
def test_slurms_nodes(gres, used, state, expected):
    (node,) = slurm_capacity.parse_nodes([["n", "p*", "up", "1/7/0/8", gres, used, state]]).values()
    assert counts(each._asdict() for each in node.gpus) == expected


def test_slurms_host_lists():
    assert slurm_capacity.expand("a[08-10,3],b,r[1-2]n[7]") == ["a08", "a09", "a10", "a3", "b", "r1n7", "r2n7"]


@pytest.mark.parametrize(
    ("spec", "ready", "free"),
    [
        ({}, "True", 5),
        ({}, "Unknown", 0),
        ({"unschedulable": True}, "True", 0),
        ({"taints": [{"key": "lab", "value": "theirs", "effect": "NoSchedule"}]}, "True", 0),
        ({"taints": [{"key": "lab", "value": "ours", "effect": "NoSchedule"}]}, "True", 5),
    ],
)
def test_kubernetes_nodes(spec, ready, free):
    status = {"capacity": {"nvidia.com/gpu": "8"}, "allocatable": {"nvidia.com/gpu": "7"}}
    status["conditions"] = [{"type": "Ready", "status": ready}]
    one = {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = {"nodeName": "n", "containers": [one, one, {}], "initContainers": [one]}
    nodes = [{"metadata": {"name": "n"}, "spec": spec, "status": status}]
    pods = [{"metadata": {"name": "p", "namespace": "x"}, "spec": pod}]
    found = kubernetes.assess(nodes, pods, True, {"tolerations": ["lab=ours"]})
    assert counts(capacity.to_json(found.gpus)) == [(None, free, 8)]


def test_runai_releases_that_tell_less():
    table = """\
                                      │ GPU
NAME  STATUS    IP Address  ROLE      │ TYPE
────  ──────    ──────────  ────      │ ────
cpu   Ready     127.0.0.1   <none>    │ -
g1    Ready     127.0.0.1   <none>    │ Tesla-T4
g2    NotReady  127.0.0.1   <none>    │ Tesla-T4
"""
    assert [node.gpus[0][:3] for node in runai.first_nodes(table)] == [("Tesla-T4", None, None), ("Tesla-T4", 0, None)]
    rows = [{"name": "g", "status": "Ready", "gpuType": "L4", "gpuAllocation": "N/A", "freeGpu": "N/A"}, {"name": "c"}]
    assert [node.gpus[0][:3] for node in runai.second_nodes(json.dumps({"nodes": rows}))] == [("L4", None, None)]
