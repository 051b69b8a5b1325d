"""`cp` between real hosts, and to the volumes of pods."""

import os
import subprocess
import sys
import time

import pytest

from harness import Terminal, until
from trees import awkward_tree, describe, parts_in

pytestmark = pytest.mark.cluster

# In the place of ssh: passes on the first 9 MB of a session's input, and the rest only once the gate is gone.
# The runner and the tree's other files, 4 MB at most, may come before the large file.
GATED_SSH = """#!{python} -IS
import os, sys, time
if sys.argv[-1] == "sh" and os.path.exists("{gate}"):
    out, into = os.pipe()
    if os.fork() == 0:
        for fd in (out, 1, 2): os.close(fd)
        passed = 0
        while data := os.read(0, 65536):
            while passed > 9e6 and os.path.exists("{gate}"): time.sleep(0.05)
            try: passed += os.write(into, data)
            except OSError: break
        os._exit(0)
    os.dup2(out, 0)
os.execv("/usr/bin/ssh", ["ssh", *sys.argv[1:]])
"""


def gate_ssh(hop):
    gate = hop.write("../gate", "")
    hop.write("../bin/ssh", GATED_SSH.format(python=sys.executable, gate=gate)).chmod(0o755)
    return gate


def has_stalled(folder):
    return any(part.stat().st_size > 4e6 for part in parts_in(folder))


@pytest.fixture
def two_hosts(site):
    """The destination has Python 3.6, the C locale and no rsync."""
    site.add("lab", "gpubox")
    hop = site.add("old", "oldbox", default=False)
    source = awkward_tree(site.shared / "tree")
    (source / "weights").write_bytes(os.urandom(20_000_000))
    return hop, source, site.shared / "copy", gate_ssh(hop)


def test_a_copy_between_two_hosts_is_killed_and_finished(two_hosts):
    hop, source, copy, gate = two_hosts

    def bytes_on_the_client():
        return sum(path.stat().st_size for path in hop.folder.rglob("*") if not path.is_symlink())

    before = bytes_on_the_client()
    command = ["cp", f"lab:{source}", f"old:{copy}"]
    terminal = Terminal(hop, *command)
    terminal.expect("/21.5 MB")
    until(lambda: terminal.expect("") or has_stalled(copy))  # A terminal that nobody reads holds up the copy.
    terminal.process.kill()
    terminal.process.wait()
    assert not (copy / "weights").exists()
    assert bytes_on_the_client() - before < 1e6
    gate.unlink()
    assert 1e7 < hop.json(*command)["sent"] < 17.6e6
    assert describe(copy) == describe(source)
    assert hop.json(*command)["sent"] == 0
    hop("cp", f"old:{copy}", ".")
    assert describe(hop.cwd / "copy") == describe(source)


def test_it_connects_again_by_itself(site, two_hosts):
    hop, source, copy, gate = two_hosts
    client = hop.popen("cp", f"lab:{source}", f"old:{copy}")
    until(lambda: has_stalled(copy))
    site.drop_connections()
    gate.unlink()
    assert (b"trying again" in client.communicate()[1], client.returncode) == (True, 0)
    assert describe(copy) == describe(source)


def test_home_the_data_folder_and_what_may_not_be_read_or_written(site):
    hop = site.add("lab", "gpubox")
    hop.write("data/f", "tokens")
    result = hop.json("cp", "data/f", f"lab:~/{site.shared.name}/")
    assert result["destination"] == f"lab:{site.cluster.home('gpubox')}/{site.shared.name}/f"
    hop("cp", "data", "lab:")
    assert hop("run", "--data", "data", "--", "cat", "data/f").stdout == "tokens"

    tree = awkward_tree(site.shared / "tree")
    (tree / "big").chmod(0o600)
    (tree / "a b").chmod(0o700)
    missed = hop.json("cp", f"lab:{tree}", f"lab:{site.shared}/copy", code=1)["missed"]
    assert sorted(each["path"] for each in missed) == [f"lab:{tree}/a b", f"lab:{tree}/big"]
    (tree / "read-only/f").write_text("changed")
    hop("cp", f"lab:{tree}", f"lab:{site.shared}/copy", code=1)
    assert describe(site.shared / "copy/read-only") == describe(tree / "read-only")
    assert "Permission denied" in hop("cp", "data/f", f"lab:{tree}", code=1).stderr


def there_and_back(hop, volume, *options):
    source = awkward_tree(hop.cwd / "data")
    hop("cp", *options, "data", "there:data")
    (landed,) = volume().glob("**/data/project-*/data")
    assert describe(landed) == describe(source)
    hop("cp", *options, "there:data", "../back")
    assert describe(hop.folder / "back") == describe(source)


def test_a_kubernetes_claim(pods):
    assert "Set its `volume`" in pods.target().refused("cp", ".", "there:x")
    claim, hop = pods.with_claim(), pods.hop
    assert "is on no volume" in hop.refused("cp", ".", "there:~/x")
    there_and_back(hop, lambda: claim)
    assert pods.get("jobs") == []


def test_runai_with_a_root(pods):
    pods.runai(2)
    there_and_back(pods.hop, lambda: pods.cluster.shared / pods.name)


def test_runpod_is_offered_a_volume_and_asks_first(runpod):
    hop = runpod.target()
    assert "no volume to copy from" in hop.refused("cp", "there:x", ".")
    assert "does not exist" in hop.refused("cp", "-y", "missing", "there:x")
    assert "is on no volume" in hop.refused("cp", "-y", ".", "there:/root")
    asked = hop.refused("cp", ".", "there:x")
    assert ("a new volume will be created" in asked, "Add -y" in asked) == (True, True)
    assert (runpod.pods, len(runpod.volumes)) == ([], 0)
    there_and_back(hop, lambda: runpod.volumes[0].path, "-y")
    assert hop("run", "-y", "--no-check", "--data", "data", "--", "cat", "data/run.sh").stdout == "run.sh"


def test_a_pod_is_kept_through_a_long_copy(runpod):
    volume = runpod.add_volume("mine", "EU-RO-1", 10)
    hop = runpod.target(volume=volume.id, boot_time="25s")  # Left alone for that long, the pod ends itself.
    hop.write("big", os.urandom(12_000_000))
    gate = gate_ssh(hop)
    client = hop.popen("cp", "-y", "big", "there:/workspace/", stderr=subprocess.STDOUT)
    until(lambda: has_stalled(volume.path))
    time.sleep(30)
    gate.unlink()
    assert client.wait() == 0, client.stdout.read()
    assert (volume.path / "big").read_bytes() == (hop.cwd / "big").read_bytes()


def test_a_modal_volume(hop, modal):
    assert "Add -y" in hop.refused("cp", ".", "there:x")
    assert modal.sandboxes == []
    there_and_back(hop, lambda: modal.volume_path("gpuhop"), "-y")
