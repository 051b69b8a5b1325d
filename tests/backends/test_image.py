import json
import os
import pwd
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import until
from servers import images
from sites import SRUN

pytestmark = pytest.mark.cluster

ENROOT = r"""#!/bin/bash
# `enroot import`, from its manual, with Apptainer doing the work.
[[ $# = 4 && $1 = import && $2 = --output ]] || { echo 'Usage: enroot import [options] [--] URI' >&2; exit 1; }
[[ $4 =~ ^docker://([^#]+#)?[a-z0-9/._-]+(:[[:alnum:]._:-]+)?$ ]] || { echo "Invalid image reference: $4" >&2; exit 1; }
[[ ! -e $3 ]] || { echo "File already exists: $3" >&2; exit 1; }
exec apptainer pull "$3" "${4/\#//}"
"""


class Builder:
    """The client's engines are those of gpubox, which sees the same folder."""

    def __init__(self, site):
        self.hop, self.folder = site.hop, site.shared / "context"
        self.tag = f"{site.cluster.registry_image.partition('/')[0]}/me/{site.shared.name}:1"
        self.folder.mkdir()
        self.base = site.cluster.docker_image
        self.ssh = shlex.join(["ssh", *site.ssh_args, "gpubox"])
        for engine in ("docker", "podman"):
            path = site.hop.folder / "bin" / engine
            path.write_text(f'#!/bin/bash\nexec {self.ssh} "set -o pipefail; {engine} ${{*@Q}} | cat"\n')
            path.chmod(0o755)

    def __call__(self, version, *options, code=0):
        lines = [f"FROM {self.base}", "ARG UID", "ARG GID", f"RUN echo {version} $UID:$GID >/built"]
        (self.folder / "Dockerfile").write_text("\n".join(lines))
        return self.hop("image", "build", "-t", self.tag, *options, self.folder, code=code)


@pytest.fixture
def build(site):
    return Builder(site)


def ids(site, host):
    user = pwd.getpwnam(site.cluster.user(host))
    return f"{user.pw_uid}:{user.pw_gid}"


@pytest.mark.parametrize(
    ("engine", "runtime"),
    [("docker", "apptainer"), ("podman", "docker"), ("podman", "pyxis"), ("docker", "edf")],
)
def test_an_image_is_built_pushed_and_run(site, build, engine, runtime):
    host = "gpubox" if runtime == "docker" else "login"
    hop = site.add("t", host, container=runtime)
    if runtime in ("pyxis", "edf"):
        assert "needs enroot" in build("one", code=2).stderr
        site.drop_in("login", "enroot", ENROOT)
        site.drop_in("login", "srun", SRUN.read_text())
    (image,) = build("one", "--on", "t", "--engine", engine).stdout.splitlines()
    assert image.endswith({"apptainer": ".sif", "pyxis": ".sqsh", "edf": ".toml"}.get(runtime, build.tag))
    assert f"one {ids(site, host)}" in hop("run", "--image", image, "--", "cat", "/built").stdout.splitlines()


def test_a_rebuilt_tag_replaces_the_file_and_spares_a_running_job(site, build):
    hop = site.add("t", "gpubox", container="apptainer")
    image, go = build("one").stdout.strip(), site.shared / "go"
    script = f"echo ready; until test -e {go}; do sleep 0.1; done; cat /built"
    job = hop.start("run", "--image", image, "--mount", site.shared, "--", "sh", "-c", script)
    until(lambda: hop("logs").stdout)
    first = Path(image).resolve()
    assert build("two").stdout.strip() == image
    go.touch()
    hop("wait", job)
    assert first.exists() and hop("logs", job).stdout.split()[:2] == ["ready", "one"]
    assert hop("run", "--image", build.tag, "--", "cat", "/built").stdout.startswith("two")
    hop("rm", "-y", job)
    build("two")
    assert not first.exists() and len(os.listdir(first.parent)) == 2


def test_what_cannot_be_built_is_not_pushed(site, build):
    hop = site.add("t", "login")
    assert "gpuhop image init" in hop.refused("image", "build", "-t", build.tag)
    assert "lower case" in hop.refused("image", "build", "-t", "Me/Image")
    assert "docker build failed" in build("; false; exit 3;", code=2).stderr
    assert build("one", "--platform", "linux/s390x", code=2).stdout == ""
    assert site.cluster.ssh("gpubox", f"docker pull {build.tag}", check=False).returncode


def test_for_kubernetes_the_ids_are_the_pods_and_the_image_is_pinned(build, pods):
    patch = {"spec": {"template": {"spec": {"securityContext": {"runAsUser": 1234, "runAsGroup": 99}}}}}
    pods.target(patch=[json.dumps(patch)])
    done = build("one", "--json")
    built = json.loads(done.stdout)
    assert (built["uid"], built["gid"], built["image"]) == (1234, 99, f"{build.tag[:-2]}@{built['digest']}")
    assert "does not tell" not in done.stderr


def test_sshd_accepts_the_starters_user_though_the_base_has_its_ids(site, build):
    """On a base with this machine's sshd, where apt-get does nothing."""
    hop, tree = site.add("t", "gpubox", container="docker"), build.folder / "tree"
    uid, gid = ids(site, "gpubox").split(":")
    images._add_libraries(tree, "/usr/sbin/sshd")
    shutil.copy("/usr/sbin/sshd", tree)
    for key in ("host", "client"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tree / key], check=True)
    shutil.move(tree / "client", hop.folder)
    (tree / "host").chmod(0o644)
    (hop.folder / "known").write_text(f"box {(tree / 'host.pub').read_text()}")
    (build.folder / "base").write_text(
        f"FROM {build.base}\nCOPY tree /\nRUN echo 'ubuntu:!:{uid}:{gid}::/:/bin/false' >>/etc/passwd"
        f" && echo ubuntu:x:{gid}: >>/etc/group && printf '#!/bin/sh' | tee /uv /uvx >/bin/apt-get && chmod +x /bin/apt-get\n"
    )
    site.cluster.ssh("gpubox", f"docker build -t base -f {build.folder}/base {build.folder}")
    hop("image", "init", build.folder / "Dockerfile")
    assert "exists already" in hop.refused("image", "init", build.folder / "Dockerfile")
    hop("image", "build", "-t", build.tag, "--build-arg=BASE=base", "--build-arg=UV=base", build.folder)
    sshd = "/sshd -i -e -f /dev/null -h /host -o AuthorizedKeysFile=/client.pub -o StrictModes=no"
    options = [f"ProxyCommand={build.ssh.replace('%', '%%')} docker run --rm -i {build.tag} {sshd}", "BatchMode=yes"]
    options += [f"UserKnownHostsFile={hop.folder}/known", f"IdentityFile={hop.folder}/client", "IdentityAgent=none"]
    argv = ["ssh", "-F", "none", *(f"-o{option}" for option in options), "user@box", "touch ~/x && id -un && id -u"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.stdout.split() == ["user", uid], done.stderr
