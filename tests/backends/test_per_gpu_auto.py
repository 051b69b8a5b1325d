"""`--per-gpu auto` under real Slurm, whose GPUs are only counted and give no readings."""

import pytest

from harness import until
from pretend_gpu import events

pytestmark = pytest.mark.cluster

STEPS = 'until [ -e {go} ]; do i=$((i + 1)); echo "step=$i loss=0.5"; sleep 0.05; done'


def test_the_gpus_of_two_nodes_follow_one_plan(site):
    hop = site.add("stat", "login")
    script = STEPS.format(go=site.shared / "go-auto")
    options = ["--nodes", 2, "-g", 1, "--cpus", 2, "--per-gpu", "auto"]
    job = hop.start("sweep", *options, "-p", "n=1..4", "--", "sh", "-c", script, "{n}")
    until(lambda: hop.status()["tasks"]["running"] == 4)
    (site.shared / "go-auto").touch()
    hop("wait", job)
    assert sorted(each["place"] for each in events(hop, "started")) == ["n1 GPU 0"] * 2 + ["n2 GPU 0"] * 2


def test_the_jobs_memory_limit_caps_the_number(site):
    hop = site.add("stat", "login")
    hold = "import itertools, time\nheld = b'x' * (110 << 20)\nfor i in itertools.count(1): print(f'step={i} loss=1'); time.sleep(0.05)"
    hop.write("hold.py", hold)
    options = ["-g", 1, "--cpus", 2, "--mem", "330M", "--per-gpu", "auto"]
    job = hop.start("sweep", *options, "-p", "n=1..40", "--", "python3", "hold.py", "{n}")
    until(lambda: any(each["limit"] == "host-memory" for each in events(hop, "packing")))
    assert [each["task"] for each in events(hop, "started")] == [0, 1]
    hop("cancel", job)
