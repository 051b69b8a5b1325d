import os
import shutil
import subprocess

import pytest

from gpuhop.remote.gpus import cores, nvidia, pool
from gpuhop.remote.runner.coordinator.health import Health
from gpuhop.remote.stopping import shutdown
from gpuhop.remote.system import processes
from harness import card, until


@pytest.fixture(params=["sysfs", "nvidia-smi"])
def gh200(request, hop, monkeypatch):
    """Four modules of 72 cores, whose bus ids differ only in the domain."""
    cards = [
        card(
            n, name="GH200 120GB", cores=f"{72 * n}-{72 * n + 71}", numa=str(n), **{"pci.bus_id": f"000000{n}9:01:00.0"}
        )
        for n in range(4)
    ]
    if request.param == "sysfs":
        for each in cards:
            hop.write(f"bus/pci/devices/00{each['index']}9:01:00.0/local_cpulist", each.pop("cores") + "\n")
    hop.gpus(cards)
    monkeypatch.setattr(cores, "SYS", str(hop.cwd))
    for name in ("PATH", "FAKE_GPUS"):
        monkeypatch.setenv(name, hop.env[name])
    return pool.discover({}).gpus


def test_gh200_tasks_stay_within_their_module(gh200):
    shares = list(cores.by_gpu(gh200, set(range(288))).values())
    assert shares == [list(range(72 * n, 72 * n + 72)) for n in range(4)]
    assert cores.share(shares[2], 1, 8) == list(range(153, 162))


def test_gh200_shares_stay_within_the_inherited_mask(gh200):
    assert list(cores.by_gpu(gh200[:3], {70, 71, 72}).values()) == [[70, 71], [72], [70, 71, 72]]


def test_gpus_near_the_same_cores_split_them_by_whole_cores(hop, monkeypatch):
    for core in range(8):
        hop.write(f"devices/system/cpu/cpu{core}/topology/thread_siblings_list", f"{core % 4},{core % 4 + 4}")
    monkeypatch.setattr(cores, "SYS", str(hop.cwd))
    assert cores.by_gpu([pool.Gpu("0", "a"), pool.Gpu("1", "b")], set(range(8))) == {
        "a": [0, 4, 1, 5],
        "b": [2, 6, 3, 7],
    }


def test_amd_gpus_get_the_cores_near_them(hop, monkeypatch):
    """As on LUMI-G, the order of the GPUs is not that of the cores. Node 0 is a CPU, and 10 sorts after 9."""
    hop.write("kfd/0/properties", "cpu_cores_count 16\nsimd_count 0\nlocation_id 0\ndomain 0\n")
    for node, bus, near in [(9, 0xC1, "8-15"), (10, 0xD1, "0-7")]:
        hop.write(f"kfd/{node}/properties", f"cpu_cores_count 0\nsimd_count 440\nlocation_id {bus << 8}\ndomain 0\n")
        hop.write(f"bus/pci/devices/0000:{bus:x}:00.0/local_cpulist", near + "\n")
    monkeypatch.setattr(cores, "SYS", str(hop.cwd))
    monkeypatch.setattr(pool, "KFD_NODES", str(hop.cwd / "kfd"))
    gpus = pool.discover({"ROCR_VISIBLE_DEVICES": "0,1"}).gpus
    assert list(cores.by_gpu(gpus, set(range(16))).values()) == [list(range(8, 16)), list(range(8))]


def test_unknown_answers_are_not_taken_for_values():
    assert nvidia.parse_cards("0, GPU-a, 0000000F:01:00.0, [N/A], NVIDIA GB10\n")[0].mode == ""
    assert nvidia.parse_topology("GPU0\t X \tN/A\t0\t\tN/A\nGPU1\tNV4\t X \t0-3,8-11\t0") == {"1": "0-3,8-11"}


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_processes_are_found_through_ps_where_there_is_no_proc(monkeypatch):
    monkeypatch.setattr(processes, "HAS_PROC", False)
    mark = {"GPUHOP_START": f"test-{os.getpid()}"}
    with subprocess.Popen(["/bin/sleep", "300"], env=mark, start_new_session=True) as child:
        assert until(lambda: processes.marked(mark)) == {child.pid}
        assert shutdown.end_all(shutdown.Target(lambda: processes.marked(mark)), grace=5) == []
    assert processes.is_alive(processes.identity())
    assert not processes.is_alive({**processes.identity(), "born": "earlier"})


def test_a_suspect_rests_so_that_it_eats_few_tasks_during_an_hour_long_one():
    health, now, eaten = Health(), 1.0, 0
    for device in ("good", "bad"):
        health.add(device, has_gpu=True)
    while now < 3600:
        assert health.record("bad", eaten, False, 1.0, now) == []
        now, eaten = max(now, health.resting_until("bad")) + 1, eaten + 1
    assert eaten < 20
    (trial,) = health.record("good", 1000, True, 3600, now)
    (verdict,) = health.record("good", trial.rerun[0], True, 3600, now + 3600)
    assert (trial.witness, verdict.witness, verdict.rerun) == ("good", None, list(range(eaten)))
