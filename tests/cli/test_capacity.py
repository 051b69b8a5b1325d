"""`gpus` on this machine, and the reading of what schedulers print."""

import getpass
import json
import os
import signal

import pytest

from capacities import counts
from harness import Terminal, card, is_alive, until, uuid

pytestmark = pytest.mark.slow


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
