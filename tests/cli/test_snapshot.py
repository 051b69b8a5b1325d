import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.runner

LIST = ["--snapshot", "--", "bash", "-c", "find . ! -type d | LC_ALL=C sort"]


def git(folder, *args):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *settings, *args], cwd=folder, check=True, capture_output=True)


def test_what_a_git_project_sends(hop):
    library = hop.folder / "library"
    library.mkdir()
    (library / "lib.py").touch()
    for args in (["init"], ["add", "."], ["commit", "-m", "x"]):
        git(library, *args)
    git(hop.cwd, "init")
    git(hop.cwd, "submodule", "add", str(library), "vendor")
    for name in ("a.py", "gone", "big/x", "out.log", "forced.log", ".env", "id_rsa", "env/pyvenv.cfg", "gpuhop-out/x"):
        hop.write(name, "x")
    hop.write("deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\n")
    hop.write(".gitignore", "*.log")
    hop.write(".gpuhopignore", "big/\r\n.git*\r\n")
    git(hop.cwd, "add", "-f", "forced.log", "gone", "big", ".env")
    (hop.cwd / "gone").unlink()
    assert hop("run", *LIST).stdout.split() == ["./.gpuhopignore", "./a.py", "./forced.log", "./vendor/lib.py"]


def test_a_snapshot_is_frozen_private_and_starts_in_the_same_sub_folder(hop):
    git(hop.cwd, "init")
    hop.write("sub/go.sh", "#!/bin/sh\ncat link; echo changed > link; [ $GPUHOP_ATTEMPT = 1 ]").chmod(0o755)
    original = hop.write("value", "old\n")
    (hop.cwd / "sub/link").symlink_to(original)
    jobs = [hop.json("run", "--snapshot", "--", "./go.sh", cwd=hop.cwd / "sub", code=1)["id"] for _ in range(2)]
    assert [hop("logs", job).stdout for job in jobs] == ["old\n", "old\n"]
    assert original.read_text() == "old\n"
    hop.write("sub/go.sh", "exit 9")
    hop("resume", jobs[0])


def test_task_dirs_keep_fixed_file_names_apart(hop):
    hop.write("base", "b")
    hop("sweep", "--task-dirs", "-p", "n=0..2", "--", "bash", "-c", "echo {n} >> base; echo {n} > result")
    folder = Path(hop.status()["folder"])
    assert [(folder / f"work/{n}/base").read_text() for n in range(3)] == ["b0\n", "b1\n", "b2\n"]
    assert [path.name for path in hop.cwd.iterdir()] == ["base"]


def test_an_ignored_input_is_pointed_out_and_data_links_it(hop):
    hop.write(".gpuhopignore", "data/")
    hop.write("data/train.bin", "tokens")
    assert "--data data/train.bin" in hop("run", "--snapshot", "--", "cat", "data/train.bin", code=1).stderr
    done = hop("run", "--snapshot", "--data", "data", "--", "cat", "data/train.bin")
    assert (done.stdout, "warning" in done.stderr) == ("tokens", False)
    hop("rm", "--older-than", "0s")
    assert hop.lines("data/train.bin") == ["tokens"]


def test_too_large_a_snapshot_is_refused_with_remedies(hop):
    with hop.write("checkpoints/last.pt", "").open("wb") as file:
        file.truncate(300 << 20)
    error = hop.refused("run", *LIST)
    assert all(words in error for words in ("300 MB  checkpoints/last.pt", ".gpuhopignore", "max_snapshot"))


def test_contents_are_stored_once_and_go_with_their_last_job(hop):
    hop.write("a", "same")
    first, second = (hop.json("run", *LIST)["id"] for _ in range(2))
    for job in (first, second):
        assert len(list(hop.home.glob("blobs/*"))) == 1
        hop("rm", job)
    assert list(hop.home.glob("blobs/*")) == []
