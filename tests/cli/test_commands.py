import json
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import gpuhop
from gpuhop.cli import group
from harness import Terminal, until

COMMANDS = ["run", "sweep", "ls", "status", "logs", "wait", "cancel", "resume", "rm", "completion", "fetch", "target"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(hop, command):
    assert f"gpuhop {command}" in hop(command, "--help").stdout.partition("Example")[2]


def headings(text):
    return re.findall(r"(?m)^(\w.*):$", text)


def test_help_groups_commands_and_options_with_the_common_ones_first(hop):
    assert headings(hop("--help").stdout)[:2] == ["Start a job", "Follow it, and get the results"]
    sweep = hop("sweep", "--help").stdout
    assert headings(sweep)[:3] == ["Tasks", "Common options", "Hyperparameter search"]
    assert re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", sweep)[:6] == [
        "--param",
        "--file",
        "--table",
        "--format",
        "--on",
        "--gpus",
    ]
    assert headings(hop("run", "--help").stdout)[0] == "Common options"
    assert headings(hop("target", "add", "--help").stdout)[:2] == ["Options", "Common settings"]


@pytest.mark.parametrize(
    ("command", "name", "former"),
    [
        ("image build", "--tag", "-t"),
        ("image build", "--dockerfile", "-f"),
        ("image build", "--dockerfile", "--file"),
        ("timeit", "--interpreter", "--python"),
        ("target add", "--runner-python", "--python"),
        ("target add", "--target-setup", "--setup"),
        ("logs", "--setup-output", "--setup"),
    ],
)
def test_a_flag_that_means_something_else_elsewhere_has_a_name_of_its_own(command, name, former):
    found = group.gpuhop
    for word in command.split():
        found = found.get_command(None, word)
    (option,) = [each for each in found.params if name in each.opts]
    assert former in option.opts
    assert option.get_help_record(click.Context(found))[0].split()[0] == name


def test_version(hop):
    assert hop("--version").stdout == f"gpuhop {gpuhop.__version__}\n"


def test_help_and_ls_import_nothing_heavy(hop):
    for command in ("--help", "ls"):
        imports = hop(command, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "click" in imports
        assert not {"rich", "tomlkit", "zipfile", "msgspec", "gpuhop.jobs.handle"} & set(imports.split())


def test_native_windows_says_how(hop):
    script = "import sys, gpuhop.cli; sys.platform = 'win32'; gpuhop.cli.main()"
    assert "WSL" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_mistypings_suggest_the_nearest(hop):
    hop("run", "--name", "resnet", "--", "true")
    assert "'sweep'" in hop.refused("swep")
    assert "--per-gpu" in hop.refused("sweep", "--pergpu", "2")
    assert "--sbatch=--exclude=VALUE" in hop.refused("run", "--exclude", "n1", "--", "true")
    assert "Slurm" not in hop.refused("run", "-p", "n=1", "--", "true")
    assert "'resnet'" in hop.refused("status", "resnte")
    assert "'local'" in hop.refused("run", "--on", "locl", "--", "true")
    assert "1h30m or 1m30s" in hop.refused("run", "-t", "1:30", "--", "true")


def test_a_job_is_an_id_a_prefix_or_a_name(hop):
    assert "no jobs yet" in hop.refused("status")
    assert hop.json("ls") == []
    old, new, other = (hop.json("run", "--name", name, "--", "true")["id"] for name in ("a", "a", "b"))
    assert [job["id"] for job in hop.json("ls")] == [other, new, old]
    assert [hop.status(job)["id"] for job in (None, "a", old, old[:6])] == [other, new, old, old]


def test_completion(hop):
    hop("run", "--name", "resnet", "--", "true")
    script = (
        'eval "$(gpuhop completion bash)"; COMP_WORDS=($1); COMP_CWORD=2; _gpuhop_completion gpuhop; echo $COMPREPLY'
    )
    for typed, completed in (("gpuhop logs resn", "resnet"), ("gpuhop sweep --per", "--per-gpu")):
        done = subprocess.run(["bash", "-c", script, "_", typed], env=hop.env, capture_output=True, text=True)
        assert done.stdout == completed + "\n"


def test_rm_spares_running_jobs_and_all_outside_the_folder(hop):
    precious = hop.write("data/precious", "keep")
    running = hop.start("run", "--", "sleep", "300")
    script = "ln -s $PWD/data $GPUHOP_OUT/link; mkdir $GPUHOP_OUT/ro; touch $GPUHOP_OUT/ro/f; chmod 500 $GPUHOP_OUT/ro"
    done = hop.start("run", "--", "bash", "-c", script)
    until(lambda: hop.status(done)["state"] == "succeeded")
    assert "gpuhop cancel" in hop.refused("rm", "-y", running)
    assert "-y" in hop.refused("rm", done)
    assert hop.json("rm", "--older-than", "1h", "-y") == {"removed": []}
    assert hop.json("rm", "--older-than", "0s", "-y") == {"removed": [done]}
    assert [folder.name for folder in hop.job_folders()] == [job["id"] for job in hop.json("ls")] == [running]
    assert precious.read_text() == "keep"


def test_rm_asks_on_a_terminal(hop):
    hop("run", "--snapshot", "--", "bash", "-c", "touch model")
    for answer, left in (("n", 1), ("y", 0)):
        terminal = Terminal(hop, "rm", "bash")
        terminal.expect("Delete them?")
        terminal.type(answer + "\n")
        terminal.process.wait()
        assert len(hop.job_folders()) == left


def test_a_job_whose_folder_is_gone_can_be_listed_and_removed(hop):
    job = hop.json("run", "--", "true")
    os.rename(job["folder"], hop.folder / "moved")
    assert hop.status()["state"] == hop.json("ls")[0]["state"] == "lost"
    assert "gone" in hop("status").stdout
    assert "gone" in hop.refused("resume", job["id"])
    hop("rm", job["id"])
    assert hop.json("ls") == []


def test_unknown_fields_are_ignored_and_newer_formats_refused(hop):
    path = Path(hop.json("run", "--", "false", code=1)["folder"], "job.json")
    document = json.loads(path.read_text())
    path.write_text(json.dumps({**document, "added_later": 1}))
    hop("resume", "false", code=1)
    path.write_text(json.dumps({**document, "format": 99}))
    assert "Upgrade" in hop.status()["reason"]
    assert "Upgrade" in hop.refused("wait")
    assert "Upgrade" in hop.refused("resume", "false")
