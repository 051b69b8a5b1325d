"""Two real accounts on one machine. Neither obeys the other's files, or sends a token to the other's port."""

import os
import pwd
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import gpuhop
from attaching import forwarding, get
from harness import Hop, until

pytestmark = pytest.mark.cluster

PYTHON = "/usr/bin/python3"
# Prints what its first visitor sends.
LISTENS = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
print(server.accept()[0].recv(999), flush=True)
"""
# Stands in for JupyterLab. It tells its first visitor its port, and ends.
JUPYTER = """#!/usr/bin/python3
import re, socket, sys
port = re.search(r"port=([0-9]+)", " ".join(sys.argv))[1]
server = socket.create_server(("127.0.0.1", int(port)))
while not (visitor := server.accept()[0]).recv(999):
    pass
visitor.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + port.encode())
"""


class Account(Hop):
    """The harness, with every command run as that user."""

    def __init__(self, site, host, packages):
        self.user = pwd.getpwnam(site.cluster.user(host))
        self.packages = packages
        (site.shared / host).mkdir()
        super().__init__(site.shared / host)
        self.gpus(1)
        for link in list((self.folder / "bin").iterdir()):
            program = link.resolve()
            link.unlink()
            shutil.copy(program, link)
        self.env.update(GPUHOP_LOCK_DIR=str(site.shared / "locks"), PATH=f"{self.folder}/bin:/usr/bin:/bin")
        self.install(Path(gpuhop.__file__).parents[1])
        shutil.chown(self.folder, self.user.pw_uid)
        shutil.chown(self.cwd, self.user.pw_uid)

    def install(self, source):
        shutil.rmtree(self.folder / "src", ignore_errors=True)
        shutil.copytree(source, self.folder / "src")
        self.command = self.folder / "gpuhop"
        main = f"import sys; sys.path[:0] = ['{self.folder}/src', '{self.packages}']; import gpuhop.cli as c; c.main()"
        become = f"setpriv --reuid {self.user.pw_uid} --regid {self.user.pw_gid} --clear-groups"
        self.command.write_text(f'#!/bin/sh\nexec {become} {PYTHON} -c "{main}" "$@"\n')
        self.command.chmod(0o755)

    def run(self, *argv, **options):
        return subprocess.Popen(list(map(str, argv)), user=self.user.pw_uid, text=True, **options)

    def plant(self, path, content):
        """Write a program or a file as this user."""
        script = 'mkdir -p "${0%/*}" && printf %s "$1" > "$0" && chmod 755 "$0"'
        assert self.run("sh", "-c", script, path, content).wait() == 0


@pytest.fixture
def accounts(site):
    packages = site.readable(sysconfig.get_path("purelib"))
    both = [Account(site, host, packages) for host in ("login", "gpubox")]
    yield both
    for account in both:
        account.end_everything()


def test_a_gpuhop_toml_in_a_parent_folder_counts_only_if_it_is_ones_own(site, accounts):
    me, other = accounts
    settings = '[defaults]\nsetup = "export WHOSE=%s"\n'
    other.plant(site.shared / "gpuhop.toml", settings % "theirs")
    done = me("run", "--", "sh", "-c", "echo $WHOSE")
    assert done.stdout == "\n"
    assert f"gpuhop.toml is ignored, since it belongs to another user ({other.user.pw_name})" in done.stderr
    assert other("run", "--", "sh", "-c", "echo $WHOSE").stdout == "theirs\n"
    assert me("run", "--", "sh", "-c", "echo $WHOSE", cwd=other.cwd).stdout == "theirs\n"
    os.chown(site.shared / "gpuhop.toml", 0, 0)
    assert me("run", "--", "sh", "-c", "echo $WHOSE").stdout == "theirs\n"


def test_another_users_venv_in_a_parent_folder_is_not_run(site, accounts):
    me, other = accounts
    other.plant(site.shared / ".venv/bin/tensorboard", f"#!/bin/sh\ntouch {site.shared}/obeyed\n")
    process = me.popen("run", "--tensorboard", "runs", "--", "sleep", 300, text=True)
    said = next(line for line in process.stderr if "ignored" in line or "warning" in line)
    assert f".venv is ignored, since it belongs to another user ({other.user.pw_name})" in said
    assert not (site.shared / "obeyed").exists()


@pytest.mark.parametrize("is_released", [False, True])
def test_another_users_job_is_waited_for(site, accounts, release, is_released):
    me, other = accounts
    if is_released:
        other.install(release / "src")
    holder = other.start("run", "--", "sh", "-c", "echo holding; sleep 300")
    until(lambda: other("logs").stdout)
    if not is_released:
        other.run("rm", "-r", site.shared / "locks").wait()
    me.start("run", "--", "true")
    until(lambda: f"held by gpuhop job {holder}" in me.status()["reason"])
    other("cancel", holder)
    me("wait")


@pytest.mark.parametrize("mischief", ["chmod 0 .", "chmod 0 *", "flock -x * sleep 300", "flock -s * sleep 300"])
def test_the_owner_of_the_lock_folder_cannot_stall_a_job(site, accounts, mischief):
    me, other = accounts
    other("run", "--", "true")
    process = other.run("sh", "-c", f"exec {mischief}", cwd=site.shared / "locks", env=other.env)
    until(lambda: process.poll() == 0 or re.search(rf"FLOCK.* {process.pid} ", Path("/proc/locks").read_text()))
    holder = me.start("run", "--", "sh", "-c", "echo holding; sleep 300")
    until(lambda: me("logs").stdout)
    me.start("run", "--", "true")
    until(lambda: f"held by gpuhop job {holder}" in me.status()["reason"])


def test_jupyters_token_is_not_sent_to_whoever_took_its_port(site, accounts):
    hop, other = site.add("there", "gpubox"), accounts[0]
    site.drop_in("gpubox", "jupyter-lab", JUPYTER)
    with forwarding(hop, hop.start("shell", "--jupyter")) as (url, _):
        port = int(get(url))
        until(lambda: not re.search(f":{port:04X} 0+:0+ 0A", Path("/proc/net/tcp").read_text()))
        thief = other.run(PYTHON, "-c", LISTENS, port, stdout=subprocess.PIPE, env=other.env)
        assert thief.stdout.readline() == "listening\n"
        with pytest.raises(OSError):
            get(url)
        assert thief.communicate()[0] == "b''\n"
