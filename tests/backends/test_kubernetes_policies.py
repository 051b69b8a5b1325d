"""Real pods under a cluster's policies and faults: admission, quotas, sidecars, a registry that is down."""

import json
import time

import pytest

from harness import until

pytestmark = pytest.mark.cluster

WHO = "import getpass, os; open(os.path.expanduser('~/made'), 'w'); print(getpass.getuser(), os.getuid())"


def enforce_restricted(pods):
    pods.cluster.kubectl("label", "namespace", pods.name, "pod-security.kubernetes.io/enforce=restricted")


def test_a_restricted_namespace(pods):
    hop = pods.target()
    enforce_restricted(pods)
    assert "Set the target's `restricted` to true" in hop("target", "check", "there", code=1).stdout
    assert "violates PodSecurity" in hop.refused("run", "--", "true")
    assert pods.get("jobs,secrets") == []
    pods.target(restricted=True)
    hop("target", "check", "there")
    assert hop("run", "--", "python3", "-c", WHO).stdout == "uid1000 1000\n"  # The image has no such user.


def test_a_quota_that_demands_limits(pods):
    hop = pods.target()
    pods.cluster.kubectl("-n", pods.name, "create", "quota", "team", "--hard=limits.cpu=4,limits.memory=8Gi")
    until(lambda: pods.get("quota")[0].get("status", {}).get("used"))
    assert "`limit_cpus`" in hop("target", "check", "there", code=1).stdout
    pods.target(limit_cpus=True)
    hop.config.write_text(hop.config.read_text() + 'cpus = 1\nmem = "1G"\n')
    hop("target", "check", "there")
    hop("run", "--", "true")
    job = hop.start("run", "--cpus", 5, "--", "true")
    until(lambda: "exceeded quota" in hop.status()["reason"])
    assert (hop.status()["state"], hop.json("cancel", job)["state"]) == ("queued", "cancelled")


def test_a_refusal_is_found_for_a_user_who_may_not_create_pods(pods):
    hop = pods.target()
    enforce_restricted(pods)
    (hop.folder / "bin/kubectl").unlink()
    wrapper = f"""#!/bin/sh
case "$*" in *--dry-run=server*) echo 'Error from server (Forbidden): pods is forbidden' >&2; exit 1;; esac
exec {pods.cluster.bin}/kubectl "$@"
"""
    hop.write("../bin/kubectl", wrapper).chmod(0o755)
    reason = hop.json("run", "--", "true", code=1)["reason"]
    assert ("violates PodSecurity" in reason, "`restricted`" in reason) == (True, True)
    until(lambda: pods.get("jobs") == [])


@pytest.mark.parametrize("code", [0, 3])
def test_a_sidecar_does_not_keep_a_job_alive(pods, code):
    hop = pods.target()
    sidecar = {"name": "mesh", "image": pods.cluster.image, "command": ["sleep", "600"]}
    patch = {"spec": {"template": {"spec": {"containers": [sidecar], "terminationGracePeriodSeconds": 1}}}}
    done = hop("run", "--patch", json.dumps(patch), "--", "sh", "-c", f"echo ran; exit {code}", code=code)
    assert done.stdout == "ran\n"
    until(lambda: pods.get("pods") == [])


def test_pods_do_not_hold_gpus_for_ever_while_another_cannot_be_placed(pods):
    hop = pods.target(boot_time="5s")
    apart = {"labelSelector": {"matchLabels": {"app.kubernetes.io/managed-by": "gpuhop"}}}
    rule = {"requiredDuringSchedulingIgnoredDuringExecution": [{**apart, "topologyKey": "kubernetes.io/hostname"}]}
    patch = {"spec": {"template": {"spec": {"affinity": {"podAntiAffinity": rule}}}}}  # The cluster has one node.
    done = hop("run", "--nodes", 2, "--patch", json.dumps(patch), "--", "true", code=1)
    assert "pods are placed one by one" in done.stderr
    assert "only 1 of its 2 pods were placed" in hop.status()["reason"]


@pytest.mark.parametrize("kind", ["kubernetes", "runai"])
def test_a_registry_that_is_down_is_waited_for_until_the_boot_time(pods, kind):
    hop = pods.hop
    pods.target(boot_time="30s") if kind == "kubernetes" else pods.runai(2, boot_time="30s")
    hop.start("run", "--image", "localhost:1/lab/image", "--", "true")
    until(lambda: "pull" in (hop.status()["reason"] or "").lower())
    first_seen = time.monotonic()
    until(lambda: hop.status()["state"] != "queued", 120)
    assert time.monotonic() - first_seen > 25
    assert "image cannot be pulled" in hop.status()["reason"]
