"""Nodes and GPUs are read from what Slurm, Kubernetes and Run:ai print."""

import json

import pytest

from capacities import counts
from gpuhop.backends.kubernetes import capacity as kubernetes
from gpuhop.backends.runai import capacity as runai
from gpuhop.remote.gpus import capacity
from gpuhop.remote.schedulers.slurm import capacity as slurm_capacity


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
    assert [node.gpus[0][:3] for node in runai.parse_v1_nodes(table)] == [
        ("Tesla-T4", None, None),
        ("Tesla-T4", 0, None),
    ]
    rows = [{"name": "g", "status": "Ready", "gpuType": "L4", "gpuAllocation": "N/A", "freeGpu": "N/A"}, {"name": "c"}]
    assert [node.gpus[0][:3] for node in runai.parse_v2_nodes(json.dumps({"nodes": rows}))] == [("L4", None, None)]
