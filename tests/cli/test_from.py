"""`--from JOB`, with a sweep that has changed since."""

import pytest

pytestmark = [pytest.mark.runner, pytest.mark.slow]

TRAIN = "echo $1 $2 >> ran; echo loss=$1; echo $1 >> $GPUHOP_OUT/checkpoint; [ ! -e fail$1 ]"
COMMAND = ["--", "sh", "train.sh", "{lr}"]


@pytest.fixture
def first(hop):
    """A sweep of 1, 2 and 3, in which 3 has failed."""
    hop.write("train.sh", TRAIN)
    failing = hop.write("fail3", "")
    job = hop.json("sweep", "-p", "lr=1,2,3", *COMMAND, code=1)["id"]
    failing.unlink()
    (hop.cwd / "ran").unlink()
    return job


def test_tasks_are_matched_by_their_values_and_keep_their_logs_and_files(hop, first):
    job = hop.json("sweep", "--from", first, "--unfinished", "-p", "lr=9,3,2,1", *COMMAND)["id"]
    assert sorted(hop.lines("ran")) == ["3", "9"]
    assert hop.outputs() == [["loss=9"], ["loss=3"], ["loss=2"], ["loss=1"]]
    assert hop("logs", "--task", 3).stdout == "loss=1\n"
    checkpoints = [hop.lines(f"gpuhop-out/{job}/out/{task}/checkpoint") for task in range(4)]
    assert checkpoints == [["9"], ["3", "3"], ["2"], ["1"]]


def test_the_best_task_may_be_one_that_was_carried_over_twice(hop, first):
    second = hop.json("sweep", "--from", first, "--unfinished")["id"]
    hop("sweep", "--from", second, "--unfinished", "-p", "lr=4,1", *COMMAND)
    hop("rm", "-y", first, second)
    (best,) = (line for line in hop("report").stdout.splitlines() if "Best" in line)
    assert "lr=1" in best


def test_a_changed_command_carries_over_and_says_so(hop, first):
    done = hop("sweep", "--from", first, "--unfinished", "-p", "lr=1,2,3", *COMMAND, "fixed")
    assert "the command differs" in done.stderr
    assert hop.lines("ran") == ["3 fixed"]


def test_changed_variables_are_pointed_out(hop, first):
    assert "variables of -e differ" in hop("sweep", "--from", first, "--unfinished", "-e", "LR=2").stderr
    job = hop.json("sweep", "-e", "LR=2", "-p", "n=0,1", "--", "test", "{n}", "=", 0, code=1)["id"]
    assert "differ" not in hop("sweep", "--from", job, "--unfinished", "-e", "LR=2", code=1).stderr


def test_a_new_parameter_makes_every_task_new(hop, first):
    done = hop("sweep", "--from", first, "--unfinished", "-p", "lr=1,2", "-p", "seed=0", *COMMAND, "{seed}")
    assert "all of them run" in done.stderr
    assert sorted(hop.lines("ran")) == ["1 0", "2 0"]


def test_lines_are_matched_by_their_text_and_repeats_are_counted(hop):
    job = hop.json("sweep", "-f", "-", input="echo a >> ran\nfalse\necho b >> ran\n", code=1)["id"]
    (hop.cwd / "ran").unlink()
    lines = "echo new >> ran\necho b >> ran\necho a >> ran\necho a >> ran\n"
    hop("sweep", "--from", job, "--unfinished", "-f", "-", input=lines)
    assert sorted(hop.lines("ran")) == ["a", "new"]


def test_a_line_that_reads_its_number_is_other_work_under_another(hop):
    line = "echo $GPUHOP_TASK >> ran\n"
    job = hop.json("sweep", "-f", "-", input=f"{line}false\n", code=1)["id"]
    hop("sweep", "--from", job, "--unfinished", "-f", "-", input=f"true\n{line}")
    assert hop.lines("ran") == ["0", "1"]


def test_from_a_sweep_of_a_release(hop, old):
    hop.write("train.sh", TRAIN)
    job = old.json("sweep", "-p", "lr=1,2", *COMMAND)["id"]
    hop("sweep", "--from", job, "--unfinished", "-p", "lr=5,1", *COMMAND)
    assert (hop.lines("ran")[2:], hop.outputs()) == (["5"], [["loss=5"], ["loss=1"]])


def test_without_unfinished_a_new_value_starts_afresh_and_other_work_goes_by_number(hop, first):
    def checkpoints(*values):
        done = hop("sweep", "--from", first, *values, "--", "sh", "-c", "grep -s . $GPUHOP_OUT/checkpoint; echo {lr}")
        return hop.outputs(), done.stderr

    found, said = checkpoints("-p", "lr=9,1")
    assert (found, "has no outputs for 1 task" in said) == ([["9"], ["1", "1"]], True)
    found, said = checkpoints("-p", "lr=10,20")
    assert (found, "the task with its number" in said) == ([["1", "10"], ["2", "20"]], True)


def test_another_command_runs_for_each_task_of_a_search_with_its_outputs(hop):
    search = ["--samples", 3, "-p", "lr=uniform(0,1)", "--", "sh", "-c", "echo {lr} > $GPUHOP_OUT/model"]
    job = hop.start("sweep", *search)
    hop("sweep", "--after", job, "--from", job, "--", "cat", "{gpuhop.out}/model")
    parameters = [task["parameters"] for task in hop.tasks(job)]
    assert hop.outputs() == [[each["lr"]] for each in parameters]
    assert ([task["parameters"] for task in hop.tasks()], hop.status()["name"]) == (parameters, "cat")
    assert "{rl} is not a parameter" in hop("sweep", "--from", job, "--dry-run", "--", "echo", "{rl}").stderr


def test_another_command_cannot_run_for_the_lines_of_a_file(hop):
    job = hop.json("sweep", "-f", hop.write("lines.txt", "true\n"))["id"]
    assert "is not a sweep over parameters" in hop.refused("sweep", "--from", job, "--", "true")


def test_another_command_is_checked_and_can_be_run_again_for_what_failed(hop, first):
    assert "no command to run" in hop.refused("sweep", "--from", first, "--", "")
    assert "--format" in hop.refused("sweep", "--from", first, "--format", "lines", "--", "true")
    said = hop("sweep", "--name", "eval", "--from", first, "--", "test", "{gpuhop.task}", "=", 0, code=1).stderr
    assert (f"also runs for the 1 task of job {first}" in said, "no task is one of" in said) == (True, False)
    hop("sweep", "--from", "eval", "--unfinished", code=1)
    assert [task["attempts"] for task in hop.tasks()] == [0, 1, 1]
