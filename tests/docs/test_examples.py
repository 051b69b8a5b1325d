"""The examples of the README, the manual and `--help`. All are parsed, and those that need no other machine are run."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from gpuhop.cli.group import gpuhop
from harness import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These need a target, PyTorch, a terminal, a repository or a file of the reader's. Their own tests run them.
ELSEWHERE = re.compile(
    r"--on |gpuhop (target|cp|repo|shell|forward|trace|timeit|image build)|torchrun|^gpuhop sweep$|4242|theirs|ckpt|pip "
)
TRAIN = """
import os, sys
print(f"step=1 val_loss={len(sys.argv) / 10} val_acc=0.5")
sys.exit("FAIL" in os.environ and os.environ["GPUHOP_TASK"] == "17" and os.environ["GPUHOP_ATTEMPT"] == "0")
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def lines_of(text):
    return [line.strip() for line in text.replace("\\\n", "").splitlines() if re.match(r"\s*(\w+=\$\()?gpuhop ", line)]


def commands(group=gpuhop):
    for name in group.list_commands(None):
        command = group.get_command(click.Context(group), name)
        yield command
        yield from commands(command) if isinstance(command, click.Group) else ()


def parse(words):
    context = gpuhop.make_context("gpuhop", [*words])
    command = gpuhop
    while isinstance(command, click.Group):
        command, words = command.get_command(context, words[0]), words[1:]
        assert command, words
    command.make_context(command.name, words, parent=context)


def test_every_example_is_a_valid_call():
    helps = [command.help for command in commands()]
    assert [text for text in helps if "gpuhop " not in text] == []
    examples = [line for text in helps for line in lines_of(text.partition("Example")[2])]
    examples += [line for page in PAGES for block in blocks(page, "sh") for line in lines_of(block)]
    examples += re.findall(r"\| `(gpuhop [^`]*)` \|", (ROOT / "docs/guide/cheat-sheet.md").read_text())
    assert len(examples) > 100
    for example in examples:
        words = shlex.shlex(example, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for call in re.split(r"\0(?:[;|>()]|&&)(?:\0|$)", "\0".join(words)):
            if call.startswith("gpuhop\0"):
                parse(call.split("\0")[1:])


def runnable(page):
    lines = (line.partition(" #")[0].strip() for block in blocks(page, "sh") for line in lines_of(block))
    return [line for line in lines if not ELSEWHERE.search(line)]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.stem)
def test_the_examples_run(hop, page):
    hop.gpus(0 if page.stem == "checks" else 4)  # With GPUs, a PyTorch for CPUs is an error.
    hop.write("train.py", TRAIN)
    hop.write("commands.txt", "python train.py\n")
    hop.write("fit.py", (ROOT / "examples/fit.py").read_text())
    hop.write("data/rows.jsonl", "{}\n")
    script = "\n".join(runnable(page)).replace("JOB", "train").replace("--from grid", "--from train")
    if re.search(r"\b(report|why train|resume|fetch|--from|env train)\b|--from", script):
        hop("sweep", "--snapshot", "--warm", "-e", "FAIL=1", "-p", "n=0..17", "--", "python", "train.py", "{n}", code=1)
    if "--unfinished" in script:  # The line before it starts another job of that name.
        script = script.replace("--from train", f"--from {hop.status()['id']}")
    done = subprocess.run(["bash", "-ex", "-c", script], cwd=hop.cwd, env=hop.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_the_python_examples_run(hop, page):
    for block in blocks(page, "python"):
        if page.stem == "stopping":
            job = hop.start("run", "--", "python", hop.write("train.py", block))
            until(lambda: hop("logs").stdout)
            hop("cancel", job)
            assert (hop.home / "jobs" / job / "out/0/checkpoint").read_text().isdigit()
        elif page.stem == "executor":
            assert hop.python(block).stdout == "SMALL: why?\n['SMALL: who?', 'SMALL: when?']\n"
        else:
            assert hop.python(block).stdout.split()[-4:] == ["0", "1", "4", "9"]


def test_the_configs_load(hop):
    examples = [block for page in PAGES for block in blocks(page, "toml")]
    for block in examples:
        (hop.config if "[targets." in block else hop.cwd / "gpuhop.toml").write_text(block)
        assert {"local", *re.findall(r"\[targets\.(\w+)", block)} <= {
            each["name"] for each in json.loads(hop("target", "ls", "--json").stdout)
        }
