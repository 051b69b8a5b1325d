"""`cp` on this machine. The same two ends run on any other."""

import os
import shutil
import subprocess

import pytest

from copies import offered
from gpuhop.remote.transfer import protocol
from harness import Terminal, until
from trees import awkward_tree, describe, parts_in


def test_a_tree_arrives_as_it_is_and_only_changes_are_sent_again(hop):
    source, copy = awkward_tree(hop.cwd / "tree"), hop.cwd / "deep/copy"
    first = hop.json("cp", "tree", "deep/copy")
    assert describe(copy) == describe(source)
    (source / "read-only/f").write_text("changed")
    (source / "run.sh").chmod(0o700)
    os.utime(source / "big")
    again = hop.json("cp", "tree", "deep/copy")
    assert (again["copied"], again["skipped"], again["sent"]) == (1, first["copied"] - 1, 7)
    assert describe(copy) == describe(source)

    (copy / "read-only/f").write_text("damaged")
    os.utime(copy / "read-only/f", ns=((source / "read-only/f").stat().st_mtime_ns,) * 2)
    assert hop.json("cp", "--checksum", "tree", "deep/copy")["sent"] == 7
    assert describe(copy) == describe(source)


def test_more_files_than_one_batch(hop):
    for number in range(2100):
        hop.write(f"many/{number % 3}/{number}", str(number))
    assert hop.json("cp", "many", "copy")["copied"] == 2100
    assert describe(hop.cwd / "copy") == describe(hop.cwd / "many")


@pytest.mark.parametrize(
    ("source", "destination", "landed"),
    [
        ("data", "there", "there/data/f"),
        ("data/", "new/", "new/data/f"),
        ("data", "same/data", "same/data/f"),
        ("data/.", "there", "there/f"),
        ("data/f", "there", "there/f"),
        ("data/f", "local:a/g", "a/g"),
        ("data/f", "local:~/project/a:b/", "a:b/f"),
    ],
)
def test_where_it_lands_both_times(hop, source, destination, landed):
    hop.write("data/f", "x")
    (hop.cwd / "there").mkdir(0o750)
    (hop.cwd / "same/data").mkdir(parents=True)
    assert [hop.json("cp", source, destination)["copied"] for _ in range(2)] == [1, 0]
    assert {str(path.relative_to(hop.cwd)) for path in hop.cwd.rglob("*") if path.is_file()} == {"data/f", landed}
    assert (hop.cwd / "there").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_cut_copy_goes_on_unless_the_source_is_another(hop, is_rewritten):
    data, out = os.urandom(1_000_000), hop.cwd / "out"
    cut = offered(out, ("f", "/big", len(data), 0, 0o644))
    cut.write(protocol.Contents([(1, 0, 300_000, None)], data[:300_000], 0))
    until(lambda: [part.stat().st_size for part in parts_in(out)] == [300_000])
    cut.close()
    source = hop.write("big", data[::-1] if is_rewritten else data)
    assert hop.json("cp", "big", "out/")["sent"] == (1_000_000 if is_rewritten else 700_000)
    assert (os.listdir(out), (out / "big").read_bytes() == source.read_bytes()) == (["big"], True)


def test_what_is_in_the_way_is_reported_and_no_link_is_written_through(hop):
    for name in ("sub/f", "file", "clash", "fine"):
        hop.write(f"data/{name}", "new")
    os.mkfifo(hop.cwd / "data/pipe")
    hop.write("outside/kept", "old")
    hop.write("to/data/clash/kept", "old")
    (hop.cwd / "to/data/sub").symlink_to("../../outside")
    (hop.cwd / "to/data/file").symlink_to("../../outside/kept")
    before = describe(hop.cwd / "outside")
    result = hop.json("cp", "data", "to", code=1)
    assert sorted(os.path.basename(each["path"]) for each in result["missed"]) == ["clash", "pipe", "sub"]
    assert describe(hop.cwd / "outside") == before
    assert [hop.lines(f"to/data/{name}") for name in ("file", "fine", "clash/kept")] == [["new"], ["new"], ["old"]]


@pytest.mark.parametrize(
    ("source", "destination", "words"),
    [
        ("nothing", "new/", "nothing does not exist"),
        ("data", "locl:x", "Did you mean"),
        ("data", "data/inner/", "into itself"),
        ("data/f", "local:data", "onto itself"),
        ("link", "link", "onto itself"),
        ("data", "data/../taken/", "is not a folder"),
        ("data", "local:../x", "not within the project"),
    ],
)
def test_refusals(hop, source, destination, words):
    hop.write("data/f", "x")
    hop.write("taken", "x")
    (hop.cwd / "link").symlink_to("taken")
    before = describe(hop.cwd)
    assert words in hop.refused("cp", source, destination)
    assert describe(hop.cwd) == before


def test_a_full_disk_keeps_the_old_file(hop):
    hop.write("big", bytes(3 << 20))
    script = "mkdir d; mount -t tmpfs -o size=1m none d; echo old > d/big; gpuhop cp big d; echo $?; cat d/big"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=hop.cwd, env=hop.env, capture_output=True)
    assert (done.stdout, b"No space left" in done.stderr) == (b"2\nold\n", True)


def test_a_terminal_gets_a_bar(hop):
    hop.write("big", bytes(3_000_000))
    terminal = Terminal(hop, "cp", "big", "copy")
    terminal.expect("copied 1 file")
    assert "3.0/3.0 MB" in terminal.screen


def test_a_folder_made_anew_is_no_longer_the_copy_and_keeps_its_mode(hop):
    hop.write("d/f", "theirs")
    hop("cp", "d", "e")
    shutil.rmtree(hop.cwd / "e")
    hop.write("e/f", "mine")
    hop("cp", "d", "e")
    assert (hop.lines("e/f"), hop.lines("e/d/f")) == (["mine"], ["theirs"])
    hop.write("o/d/x", "").parent.chmod(0o775)
    (hop.cwd / "d").chmod(0o700)
    hop("cp", "d", "o/d")
    assert (hop.cwd / "o/d").stat().st_mode & 0o777 == 0o775
