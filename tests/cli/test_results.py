"""`fetch` and `--from`. Their work is the same on every target; `test_conformance.py` covers the way there."""

import os

import pytest

pytestmark = pytest.mark.runner


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_a_file_that_a_pattern_reaches_twice_is_fetched_once(hop):
    hop("sweep", "-p", "n=0,1", "--", "sh", "-c", "echo {n} > $GPUHOP_OUT/r")
    hop("fetch", "sh", "out/**", "--to", "got")
    assert files_in(hop.cwd / "got") == ["out/0/r", "out/1/r"]


def test_earlier_downloads_in_a_live_folder_are_not_fetched_as_results(hop):
    job = hop.json("run", "--keep", "*", "--", "sh", "-c", "echo 1 > a; echo 2 > $GPUHOP_OUT/b")["id"]
    hop("fetch", job)
    assert files_in(hop.cwd / "gpuhop-out" / job) == ["a", "out/0/b"]


def test_fetch_follows_no_link_out_of_the_job_or_the_destination(hop):
    outside = hop.write("../outside/private", "x").parent
    script = (
        f"mkdir -p r/sub; echo 1 > r/sub/a; ln -s sub/a r/latest; ln -s {outside} r/dir; ln -s {outside}/private r/file"
    )
    hop("run", "--snapshot", "--", "sh", "-c", script)
    assert "r/dir is a link" in hop("fetch", "sh", "r", "--to", "got").stderr
    assert files_in(hop.cwd / "got") == ["r/latest", "r/sub/a"]
    (hop.cwd / "trap").mkdir()
    (hop.cwd / "trap/r").symlink_to(outside)
    assert "outside" in hop.refused("fetch", "sh", "r", "--to", "trap")
    assert os.listdir(outside) == ["private"]
    assert "within" in hop.refused("fetch", "sh", "../*")
    hop("fetch", "sh", "*.none", code=1)


@pytest.mark.slow
def test_a_large_sweep_is_fetched_whole(hop):
    hop.write("jobs", "/bin/true\n" * 2100 + "touch $GPUHOP_OUT/late.txt\n")
    job = hop.json("sweep", "-f", "jobs")["id"]
    assert files_in(hop.cwd / "gpuhop-out" / job) == ["out/2100/late.txt"]
    assert hop.json("fetch", job, "late.*", "none", code=1)["unmatched"] == ["none"]


def test_task_dirs_come_home_apart(hop):
    job = hop.json("sweep", "--task-dirs", "--keep", "*.txt", "-p", "n=0,1", "--", "touch", "result.txt", "{n}.tmp")
    assert files_in(hop.cwd / "gpuhop-out" / job["id"]) == ["work/0/result.txt", "work/1/result.txt"]
    assert "never downloaded" in hop.refused("rm", job["id"])


def test_from_puts_todays_code_over_a_copy_of_the_outputs(hop):
    hop.write("go.sh", "echo 1 > checkpoint; echo 1 > $GPUHOP_OUT/n; echo 'exit 9' > lib.sh")
    hop.write("lib.sh", "")
    hop.write("dropped", "")
    old = hop.json("run", "--snapshot", "--", "sh", "go.sh")
    hop.write("go.sh", ". ./lib.sh; echo 2 >> checkpoint; cat checkpoint $GPUHOP_OUT/n; ls")
    (hop.cwd / "dropped").unlink()
    for _ in range(2):
        assert hop("run", "--from", old["id"]).stdout.split() == ["1", "2", "1", "checkpoint", "go.sh", "lib.sh"]


def test_unfinished_runs_what_did_not_succeed_under_the_same_numbers(hop):
    hop.write("go.sh", "echo before > note; [ $1 != 1 -a $1 != 4 ]")
    old = hop.json("sweep", "--task-dirs", "-p", "n=0..4", "--", "sh", "go.sh", "{n}", code=1)["id"]
    hop.write("go.sh", "echo $GPUHOP_TASK $1 $(cat note)")
    assert "has succeeded" in hop.refused("sweep", "--from", old, "--unfinished", "-p", "n=0", "--", "echo", "{n}")
    assert hop.json("sweep", "--from", old, "--unfinished")["tasks"]["succeeded"] == 5
    assert hop.outputs() == [["1 1 before"], ["4 4 before"]]
    assert "--from" in hop.refused("sweep", "--unfinished", "-p", "n=0", "--", "echo", "{n}")


def test_only_new_files_count_as_downloaded(hop):
    hop("sweep", "--name", "s", "-p", "n=0,1", "--", "sh", "-c", "echo {n} > $GPUHOP_OUT/f")
    assert "downloaded 1 file, 2 bytes, to gpuhop-out/" in hop("extend", "s", "-p", "n=2").stderr
    assert "is up to date, with 3 files" in hop("wait").stderr
    assert hop.json("fetch")["files"] == 3
