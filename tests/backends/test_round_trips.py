"""Over real sshd, round trips do not grow with tasks, jobs or bytes, and targets are asked at the same time."""

import os

import pytest

from harness import until
from slow_link import count_round_trips

pytestmark = pytest.mark.cluster

MOST = 16  # For any one command that does not wait for a job.


@pytest.fixture
def box(site):
    return site.add("box", "gpubox")


def test_reading_a_sweep(box):
    line = "echo step 1 loss=0.{n}; echo {n} > $GPUHOP_OUT/n; echo 'FileNotFoundError: No such file: data/{n}'; exit 1"
    box.write("lines.txt", "".join(line.format(n=n) + "\n" for n in range(300)))
    job = box.json("sweep", "--slots", 8, "-f", "lines.txt", code=1)["id"]
    count = count_round_trips(box)
    commands = ["status", "status --all", "logs", "why", "report", "report --html page.html", f"fetch {job} --to again"]
    trips = {command: count(lambda command=command: box(*command.split())) for command in commands}
    assert max(trips.values()) <= MOST, trips
    assert count(lambda: box("wait", code=1)) <= 2 * MOST
    assert [lines[0] for lines in box.outputs()] == [f"step 1 loss=0.{n}" for n in range(300)]
    assert box.lines("again/out/299/n") == ["299"]


def test_large_logs_and_files_in_both_directions(box):
    data = os.urandom(12 << 20) + b"text\n" * (2 << 20)
    box.write("data.bin", data)
    job = box.json("run", "--keep", "copy", "--", "sh", "-c", "cp data.bin copy; cat data.bin")["id"]
    count, outputs = count_round_trips(box), []
    assert count(lambda: outputs.append(box("logs", text=False).stdout)) <= MOST
    assert count(lambda: box("fetch", job, "--to", "../again")) <= MOST
    assert outputs == [data] == [(box.folder / "again/copy").read_bytes()]


def test_the_results_of_a_map(box):
    box.python("""
        def call(n):
            return bytes(100_000 // (n % 3))
        results = list(gpuhop.map(call, range(150), slots=8, return_exceptions=True))
        assert results[1:3] == [bytes(100_000), bytes(50_000)]
    """)
    job = box.status()["id"]
    program = f"assert len(list(gpuhop.get({job!r}).results(return_exceptions=True))) == 150"
    assert count_round_trips(box)(lambda: box.python(program)) <= MOST


def test_other_calls_can_be_made_while_results_stream_and_a_loop_can_be_left(box):
    box.python("""
        results = gpuhop.map(lambda n: __import__("os").urandom(3_000_000), range(4), slots=4)
        sizes = [len(result) for result in results]
        job = results.job
        assert [(len(result), job.status().state) for result in job.results()] == [(3_000_000, "succeeded")] * 4
        next(job.results())
        assert job.status().state == "succeeded"
    """)


def test_submitting_and_listing_on_slurm(site):
    hop = site.add("s", "login")
    for number in range(200):
        hop.write(f"module{number}.py", f"x = {number}")
    for _ in range(5):
        hop.start("sweep", "--jobs", 2, "--sbatch=--hold", "-p", "n=0,1", "--", "true", "{n}")
    count = count_round_trips(hop)
    assert count(lambda: hop("run", "-d", "--sbatch=--hold", "--", "true")) <= 10
    assert count(lambda: hop("ls")) == 2


def test_ls_asks_all_targets_at_once(site):
    names = ["a", "b", "c"]
    for name in names:
        hop = site.add(name, "gpubox", default=False, ssh_args=[*site.ssh_args, "-o", f"SetEnv=TARGET={name}"])
        hop.start("run", "--on", name, "--", "sleep", "300")
    site.drop_connections()
    # Each login waits for the others to begin, so logins in series would never end.
    begun = hop.folder / "begun"
    begun.mkdir()
    waiting = (
        f'touch {begun}/$$; until [ $(ls {begun} | wc -l) = 3 ]; do sleep 0.1; done; echo "Connection timed out" >&2'
    )
    ssh = f'#!/bin/sh\ncase "$*" in *-N*) {waiting}; exit 255;; esac\nexec /usr/bin/ssh "$@"'
    hop.write("../bin/ssh", ssh).chmod(0o755)
    client = hop.popen("ls")
    until(lambda: client.poll() is not None)
    assert client.stdout.read().count(b"unknown") == 3
