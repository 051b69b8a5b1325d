"""`gpus` on the test servers and the services' fakes."""

import json
import subprocess
from pathlib import Path

import pytest

from harness import Terminal, until

pytestmark = pytest.mark.cluster


def ask(hop, target="there", **options):
    return hop.json("gpus", "--on", target, **options)[0]


def counts(found):
    return [(each["type"], each["free"], each["total"]) for each in found["gpus"]]


def test_slurm_counts_each_node_once_and_a_drained_one_is_not_free(site):
    site.add("b", "gpubox", default=False)
    hop = site.add("s", "login", quota="echo 1T left")
    job = hop.start("run", "-g", 3, "--", "sleep", "300")
    until(lambda: site.slurm_jobs(job, "RUNNING"))
    array = ["--array=1-2", "--begin=now+1hour", "--job-name=gpuhop-other", "--output=/dev/null", "--wrap=true"]
    site.cluster.slurm("sbatch", "--gpus=1", *array)
    site.cluster.slurm("sbatch", *array)
    _, box, found = hop.json("gpus")
    assert (box["error"], counts(found), found["waiting"], found["quota"]) == (None, [("h100", 5, 8)], 2, "1T left")
    idle, busy = sorted(found["nodes"], key=lambda node: len(node["holders"]))
    assert [(each["what"], each["gpus"]) for each in busy["holders"]] == [(f"job {site.slurm_jobs(job)[0][0]}", 3)]
    assert {"gpu", "urgent"} <= set(idle["groups"])
    site.cluster.slurm("scontrol", "update", f"nodename={idle['name']}", "state=drain", "reason=test")
    try:
        said = hop("gpus", "--on", "s").stdout
    finally:
        site.cluster.slurm("scontrol", "update", f"nodename={idle['name']}", "state=resume")
    print(said)
    assert said.splitlines()[1].split() == ["s", "h100", "1", "8", "2"]
    assert "drain" in said


def test_passphrases_are_asked_in_turn(site):
    hop, config = site.hop, site.cluster.ssh_config.read_text()
    original = config.partition("IdentityFile ")[2].split()[0]
    key = hop.write("../key", Path(original).read_bytes())
    key.chmod(0o600)
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "open sesame", "-f", key], check=True)
    site.ssh_args[1] = str(hop.write("../ssh_config", config.replace(original, str(key))))
    site.add("b", "gpubox", default=False)
    site.add("s", "login")
    terminal, askers = Terminal(hop, "gpus"), set()

    def has_news():
        terminal.expect("")
        return "Enter passphrase" in terminal.screen or "h100" in terminal.screen or terminal.process.poll() is not None

    while until(has_news) and terminal.process.poll() is None:
        if "Enter passphrase" in terminal.screen:
            assert terminal.screen.count("Enter passphrase") == 1
            askers.add(terminal.screen.partition("] Enter passphrase")[0][-1])
            terminal.screen = ""
            terminal.type("open sesame\n")
    terminal.expect("h100")
    assert (askers, terminal.process.wait()) == ({"b", "s"}, 0)
    assert not any(word in terminal.screen for word in ("sesame", "unreachable"))


def test_kubernetes_with_all_rights_and_with_few(pods):
    hop = pods.target()
    hop.start("run", "-g", 2, "--", "sleep", "300")
    hop.start("run", "-g", 1000, "--", "true")
    until(lambda: pods.running_pods() and len(pods.get("pods")) == 2)
    found = ask(hop)
    ((kind, free, total),), holders = counts(found), found["nodes"][0]["holders"]
    assert (kind, total, free) == ("NVIDIA-H100-80GB-HBM3", 64, 64 - sum(each["gpus"] or 0 for each in holders))
    assert [each["gpus"] for each in holders if each["who"] == pods.name] == [2]
    assert found["waiting"] >= 1  # Other tests share the cluster.

    pods.cluster.kubectl("-n", pods.name, "create", "role", "pods", "--verb=list", "--resource=pods")
    pods.cluster.kubectl("-n", pods.name, "create", "rolebinding", "pods", "--role=pods", "--user=student")
    (hop.folder / "bin/kubectl").unlink()
    hop.write("../bin/kubectl", f'#!/bin/sh\nexec {pods.cluster.bin}/kubectl --as=student "$@"\n').chmod(0o755)
    found = ask(hop)
    assert (counts(found), found["waiting"], found["holders"][0]["gpus"]) == ([(None, None, None)], None, 2)
    assert "1 wait" in found["notes"][1]


@pytest.mark.parametrize("generation", [1, 2])
def test_runai(pods, generation):
    from kube.runai import nodes

    fake, hop = pods.runai(generation), pods.hop
    nodes.teach(fake)
    job = hop.start("run", "-g", 2, "--", "sleep", "300")
    hop.start("run", "-g", 1000, "--", "true")
    until(pods.running_pods)
    found = ask(hop)
    assert (counts(found), found["waiting"]) == ([(nodes.GPU_TYPE, 62, 64)], 1)
    (holder,) = (found["nodes"][0] if generation == 1 else found)["holders"]
    assert (job in holder["what"], holder["gpus"]) == (True, 2)
    nodes.teach(fake, may_list=False)
    assert counts(ask(hop)) == [(None, None, None)]
    fake.expire_login()
    assert "runai login" in ask(hop, code=1)["error"]


def test_runpods_prices_and_stock(hop, runpod):
    runpod.catalog.free["NVIDIA A40", "EU-RO-1"] = 0
    runpod.catalog.free["NVIDIA B200", "EU-RO-1"] = 1
    runpod.target(datacenters=["EU-RO-1"])
    found = ask(hop)
    terms = {each["type"]: (each["price"], each["stock"], each["free"]) for each in found["gpus"]}
    assert (terms["A40"], terms["B200"]) == ((0.44, "none", None), (6.79, "low", None))
    assert [node["name"] for node in found["nodes"]] == ["EU-RO-1"]
    runpod.target(cloud="community")
    said = hop("gpus").stdout
    assert ("A40" in said, "$5.98" in said) == (False, True)
    # A refused login is not tried again, so the watch ends.
    done = hop("gpus", "--on", "there", "--watch", "--json", env={"RUNPOD_API_KEY": "wrong"}, code=1)
    assert json.loads(done.stdout)[0]["error"]


def test_modals_prices(hop, modal):
    modal.rates["gpu_hour_cost_h100"] = "3.21"
    assert {"type": "H100", "price": 3.21, "stock": None}.items() <= ask(hop)["gpus"][7].items()
    assert "modal setup" in ask(hop, code=1, env={"MODAL_TOKEN_SECRET": "as-wrong"})["error"]
