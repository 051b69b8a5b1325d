"""Each command that `why` advises is run as it is printed."""

import shlex

import pytest

from gpuhop.remote.diagnosis import rules
from harness import advised_commands
from wheels import make_wheelhouse

pytestmark = pytest.mark.slow

RULES = {(each.rule.cause, each.rule.fix): each.rule for each in rules.patterns()}
FAILURES = [rule for rule in RULES.values() if rule.weight not in ("harmless", "hint")]


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_all_advice_runs_the_job_once_the_cause_is_gone(hop, kind):
    hop.gpus(1)
    hop.env.update(UV_OFFLINE="1")
    options = ["--snapshot", "--per-gpu", 2, "-p", "n=0"] if kind == "sweep" else []
    tried = set()
    for rule in FAILURES:
        hop.write("log", f"{rule.example}\n")
        (hop.folder / "cured").unlink(missing_ok=True)
        job = hop.json(
            kind, *options, "--", "sh", "-c", f"[ -e {hop.folder}/cured ] && exit; cat log; exit 1", "{n}", code=1
        )["id"]
        for command in advised_commands(hop):
            if (shape := shlex.join(command).replace(job, "JOB")) not in tried:
                tried.add(shape)
                (hop.folder / "cured").touch()
                hop(*command)
    assert len(tried) > 10


def test_after_an_edit_a_sweep_runs_what_failed_with_its_options(hop):
    hop.gpus(2)
    hop.write(
        "t.py",
        "import os, sys\nprint(int(sys.argv[1]) or sys.exit('KeyError: k'), os.environ['A'], os.environ['B'], os.environ['CUDA_VISIBLE_DEVICES'])",
    )
    options = ["--snapshot", "-g", 2, "--gpus-per-task", 2, "-e", "A=a b", "--setup", "export B='it is'", "-t", "90s"]
    hop("sweep", *options, "-p", "n=0,1", "--", "python", "t.py", "{n}", code=1)
    (command,) = advised_commands(hop)
    hop.write("t.py", (hop.cwd / "t.py").read_text().replace(" or sys.exit('KeyError: k')", ""))
    hop(*command)
    assert hop.outputs() == [["0 a b it is 0,1"], ["1 a b it is 0,1"]]


def test_a_live_folder_is_resumed_after_an_edit(hop):
    hop.write("t.py", "1 / 0")
    hop("run", "--", "python", "t.py", code=1)
    hop.write("t.py", "print('fixed')")
    assert [hop(*command).stdout for command in advised_commands(hop)] == ["fixed\n"]


@pytest.mark.parametrize("path", ["'data/train/rows.txt'", "os.path.abspath('data/train/rows.txt')"])
def test_an_ignored_file_is_to_be_named_as_data(hop, path):
    hop.write(".gpuhopignore", "*.txt\n")
    hop.write("data/train/.gitkeep", "")
    hop.write("data/train/rows.txt", "rows")
    hop.write("t.py", f"import os\nprint(open({path}).read())")
    said = hop("run", "--snapshot", "--", "python", "t.py", code=1).stderr
    assert ("missing from the job's snapshot" in said, "Correct the code" in said) == (True, False)
    assert [hop(*command).stdout for command in advised_commands(hop)] == ["rows\n"]


def test_a_missing_module_is_installed_from_the_projects_file(hop):
    hop.write("requirements.txt", make_wheelhouse(hop.folder / "wheels") + "alpha\n")
    hop("run", "--", "python", "-c", "import alpha; print('imported')", code=1)
    assert [hop(*command).stdout for command in advised_commands(hop)] == ["imported\n"]


def test_a_module_of_the_project_is_put_on_the_path(hop):
    hop.write("mine/__init__.py", "print('imported')")
    hop.write("tools/t.py", "import mine")
    hop("run", "--no-check", "--", "python", "tools/t.py", code=1)
    assert [hop(*command).stdout for command in advised_commands(hop)] == ["imported\n"]


def test_a_package_is_added_to_the_jobs_environment(hop):
    hop.write("requirements.txt", make_wheelhouse(hop.folder / "wheels") + "alpha\n")
    hop.write("t.py", "import alpha, gamma; print('imported')")
    hop("run", "--python-env", "requirements.txt", "--", "python", "t.py", code=1)
    assert hop(*advised_commands(hop)[0]).stdout == "imported\n"


def test_conda_that_was_not_activated_is_named(hop):
    hop.write("go.sh", "echo \"CondaError: Run 'conda init' before 'conda activate'\"\npython -c 'import alpha'\n")
    hop("run", "--", "bash", "go.sh", code=1)
    found = hop.json("why")
    assert ("conda environment was not activated" in found["summary"], "--setup 'conda activate" in found["fix"]) == (
        True,
        True,
    )


def test_a_time_limit_is_doubled(hop):
    for options in (["run", "-t", "1s"], ["sweep", "--task-time", "1s", "-p", "n=0"]):
        hop(*options, "--", "sh", "-c", "sleep 2", "{n}", code=None)
        (command,) = advised_commands(hop)
        hop(*command)


def test_the_summary_of_a_failed_sweep_gives_each_command_once(hop):
    hop.write("divide.py", "import sys\ndef divide(n):\n    return 1 / n\ndivide(int(sys.argv[1]))\n")
    done = hop("sweep", "-p", "n=1,0", "--", "python", "divide.py", "{n}", code=1)
    assert "\nTask 1: The program raised ZeroDivisionError" in done.stderr
    assert done.stderr.count("gpuhop resume") == 1
    assert hop.json("why", "--task", 0)["summary"] == "Task 0 has succeeded."


def test_advice_repeats_a_time_limit_as_one_would_type_it(hop):
    done = hop("run", "--snapshot", "-t", "2h", "--grace", "90s", "--", "python", "-c", "1 / 0", code=1)
    assert "--grace 90s --time 2h" in done.stderr
    assert "To run it again, with the code that was submitted: gpuhop resume" in done.stderr
