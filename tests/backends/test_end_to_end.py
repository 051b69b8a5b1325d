"""From a client with only an SSH config: two nodes, Apptainer, PyTorch, a preemption, and results at home."""

import json
import sys
import sysconfig

import pytest

from harness import until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

TRAIN = """
import json, os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
checkpoint = pathlib.Path("checkpoint")
resumed = checkpoint.exists()
dist.barrier()
checkpoint.touch()
print("formed", flush=True)
while not resumed:
    time.sleep(1)
if dist.get_rank() == 0:
    pathlib.Path("result.json").write_text(json.dumps([dist.get_world_size(), total.item()]))
dist.destroy_process_group()
"""


@pytest.fixture
def stat(site):
    ssh = [f"--ssh-args={word}" for word in site.ssh_args]
    site.hop("target", "add", "stat", "login", *ssh, "--root", site.root("stat"))
    return ["--on", "stat", "--nodes", "2", "--requeue", "--image", site.cluster.sif]


def test_torchrun_on_two_nodes_survives_a_preemption(site, stat):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the image's Python is 3.11, and must be able to import this environment's PyTorch")
    hop = site.hop
    hop.write("train.py", TRAIN)
    torch = ["--mount", f"{site.readable(sysconfig.get_path('purelib'))}:/torch:ro", "-e", "PYTHONPATH=/torch"]
    libraries = [
        "--mount",
        "/usr/lib:/host-lib:ro",
        "-e",
        f"LD_LIBRARY_PATH=/host-lib/{sysconfig.get_config_var('MULTIARCH')}",
    ]
    command = ["python3", "-m", "torch.distributed.run", "train.py"]
    job = hop.start("run", *stat, *torch, *libraries, "-g", "2", "--mem", "4G", "--keep", "result.json", "--", *command)
    until(lambda: hop("logs").stdout.count("formed") == 4 or hop.status()["state"] == "failed", 200)
    site.cluster.preempt("n2")
    assert hop.json("wait", job)["state"] == "succeeded", hop("logs").stdout
    assert json.loads((hop.cwd / f"gpuhop-out/{job}/result.json").read_text()) == [4, 10.0]
    assert hop.tasks()[0]["attempts"] == 2


def test_a_sweep_on_two_nodes_survives_a_preemption(site, stat):
    hop = site.hop
    script = f"trap 'sleep 1; echo saved; exit 0' TERM; [ {{n}} -lt 6 -o -e {site.root('stat')}/go ] || {{ echo up; sleep 300 & wait; }}; hostname > $GPUHOP_OUT/host"
    job = hop.start("sweep", *stat, "-g", "2", "-p", "n=0..15", "--", "sh", "-c", script)
    until(lambda: hop.outputs() == [["up"]] * 4)
    (site.shared / "stat/go").touch()
    site.cluster.preempt("n1")
    hop("wait", job)
    hosts = [path.read_text() for path in hop.cwd.glob(f"gpuhop-out/{job}/out/*/host")]
    assert (len(hosts), set(hosts)) == (16, {"n1\n", "n2\n"})
    assert [task["attempts"] for task in hop.tasks()] == [1] * 6 + [2] * 4 + [1] * 6
    assert [hop("logs", "--task", n, "--attempt", 0).stdout.split()[-1] for n in range(6, 10)] == ["saved"] * 4
