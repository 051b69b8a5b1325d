"""A sweep's task that succeeds leaves no empty file or folder."""

from pathlib import Path

import pytest

from harness import until

pytestmark = pytest.mark.runner


def left(status):
    folder = Path(status["folder"])
    return sorted(str(path.relative_to(folder)) for top in ("logs", "out") for path in (folder / top).iterdir())


def test_only_what_was_written_or_failed_is_left(hop):
    lines = ['test -d "$GPUHOP_OUT"', "sleep 1.3", "echo said", 'touch "$GPUHOP_OUT/file"', "false", "sleep 60"]
    status = hop.json("sweep", "--slots", 6, "--task-time", "3s", "-f", "-", input="\n".join(lines), code=1)
    assert left(status) == ["logs/2.0.log", "logs/4.0.log", "logs/5.0.log", "out/3", "out/4", "out/5"]
    assert left(hop.json("run", "--", "true")) == ["logs/0.0.log", "out/0"]


def test_each_task_starts_with_a_clean_folder_and_none_is_kept_while_the_sweep_runs(hop):
    usual = 'test -w "$GPUHOP_OUT" -a -z "$(ls -A "$GPUHOP_OUT")" -a "$(stat -c %a "$GPUHOP_OUT")" != 500'
    alone = 'until [ "$(ls "$GPUHOP_OUT/..")" = "$(printf "3\\n5")" ]; do sleep 0.05; done'
    lines = [usual, 'chmod 500 "$GPUHOP_OUT"', usual, 'touch "$GPUHOP_OUT/.hidden"', usual, alone]
    assert left(hop.json("sweep", "--slots", 1, "--task-time", "20s", "-f", "-", input="\n".join(lines))) == ["out/3"]


def test_every_reader_takes_a_missing_one_as_empty(hop):
    job = hop.json("sweep", "-p", "n=0,1", "--", "test", "{n}", "=", "0", code=1)["id"]
    assert [hop("logs", *options).stdout for options in ([], ["--task", 0], ["--task", 0, "--attempt", 0])] == [""] * 3
    assert hop.python(f"print(repr(gpuhop.get({job!r}).logs(task=0)))").stdout == "''\n"
    for command in (["why", "--task", 0], ["report"], ["report", "--html", "page.html"], ["fetch"], ["status"]):
        hop(*command)
    again = hop.json("sweep", "--from", job, "--unfinished", "-p", "n=0,1", "--", "test", "-n", "{n}")
    assert (again["tasks"]["succeeded"], left(again), hop("logs").stdout) == (2, [], "")


def test_a_failed_attempts_log_is_not_taken_for_that_of_a_silent_success(hop):
    lines = '[ "$GPUHOP_ATTEMPT" = 1 ] || { echo loss=99; exit 1; }\nfalse\n'
    job = hop.json("sweep", "--retries", 1, "-f", "-", input=lines, code=1)["id"]
    assert (hop("logs", "--task", 0).stdout, hop("logs", "--task", 0, "--attempt", 0).stdout) == ("", "loss=99\n")
    hop("sweep", "--from", job, "--unfinished", code=1)
    assert hop("logs", "--task", 0).stdout == ""


def test_a_process_that_a_task_left_behind_can_still_write(hop):
    wait = "until [ -e go ]; do sleep 0.05; done"
    lines = [
        f"setsid sh -c '{wait}; echo late > $GPUHOP_OUT/file' >/dev/null 2>&1 & true",
        f"setsid sh -c '{wait}; echo late' & true",
        "setsid sleep 0.1 >/dev/null 2>&1 & true",
        "sleep 0.5",
    ]
    status = hop.json("sweep", "--slots", 1, "-f", "-", input="\n".join(lines))
    hop.write("go", "")
    until(lambda: hop.outputs() == [["late"]] and Path(status["folder"], "out/0/file").exists())
    assert left(status) == ["logs/1.0.log", "out/0", "out/1"]


def test_a_sweep_whose_logs_would_come_near_a_quota_is_warned_of(hop):
    warnings = [hop("sweep", "--dry-run", "-p", f"n=1..{tasks}", "--", "echo", "{n}").stderr for tasks in (5000, 60000)]
    assert ["a quota may allow only 100,000 files" in warning for warning in warnings] == [False, True]
