"""The examples of the README, the manual and `--help`. All are parsed, and those that show their output are run."""

import json
import re
import shlex
import shutil
import subprocess

import click
import pytest

import manual
from gpuhop.cli.group import gpuhop
from harness import until
from manual import PAGES, ROOT, blocks
from sites import WHEELS

pytestmark = pytest.mark.slow

NEEDS_CLUSTER = re.compile(r"--on (stat|lab|kube|runpod|modal)|on=.stat|target add")
USES_FRAMEWORKS = {"frameworks", "from-submitit"}


def lines_of(text):
    lines = (line.removeprefix("$ ") for line in text.replace("\\\n", "").splitlines())
    return [line.strip() for line in lines if re.match(r"\s*(\w+=\$\()?gpuhop ", line)]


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
    for page in PAGES:
        examples += [line for block in blocks(page, "(?:sh|console)") for line in lines_of(block)]
        if "guide" in page.parts or page.stem == "quickstart":
            examples += re.findall(r"\| `(gpuhop [^`]*)` \|", page.read_text())
    assert len(examples) > 200
    for example in examples:
        example = example.replace("$SLACK_WEBHOOK_URL", "https://localhost/hook")
        words = shlex.shlex(example, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for call in re.split(r"\0(?:[;|>()]|&&)(?:\0|$)", "\0".join(words)):
            if call.startswith("gpuhop\0"):
                parse(call.split("\0")[1:])


def marked(page):
    text = "\n".join(step.text for step in manual.steps(page) if step.language != "toml")
    marks = [pytest.mark.frameworks] if "torch" in text else []
    if NEEDS_CLUSTER.search(text):
        marks = [pytest.mark.cluster, pytest.mark.timeout(600)]
    return pytest.param(page, text, marks=marks, id=str(page.relative_to(ROOT)))


def set_up_slurm(request, hop, page, text):
    """Make the test cluster answer to the manual's names, and install packages from the disk."""
    site = request.getfixturevalue("site")
    addresses = 'set -- "${@/me@login.example.edu/login}"'
    hop.write("../bin/ssh", f'#!/bin/bash\n{addresses}\nexec /usr/bin/ssh {shlex.join(site.ssh_args)} "$@"\n').chmod(
        0o755
    )
    requirements = (hop.cwd / "requirements.txt").read_text()
    hop.write("requirements.txt", f"--no-index\n--find-links {site.readable(WHEELS)}\n{requirements}")
    for host in ("login", "gpubox"):
        request.addfinalizer(lambda host=host: shutil.rmtree(site.cluster.home(host) / ".gpuhop", ignore_errors=True))
    if "target add" not in text:
        setup = [site.packages()] if page.stem in USES_FRAMEWORKS else []
        if "environment.yml" in text:
            setup.append(shlex.join(["export", *site.conda("login", "micromamba")]))
            environment = (hop.cwd / "environment.yml").read_text()
            hop.write("environment.yml", environment.replace("conda-forge", (site.shared / "conda-forge").as_uri()))
        site.add("stat", "login", default=False, setup=setup)


@pytest.mark.parametrize(("page", "text"), [marked(page) for page in PAGES if manual.steps(page)])
def test_the_examples_print_what_the_page_shows(request, hop, page, text):
    shutil.copytree(ROOT / "examples", hop.cwd, dirs_exist_ok=True, ignore=shutil.ignore_patterns("gpuhop-out"))
    hop.gpus(0 if "torch" in text else 2)  # With GPUs, a PyTorch for CPUs is an error.
    if re.search(r"\b(stat|lab)\b", text):
        set_up_slurm(request, hop, page, text)
    if "--on runpod" in text:
        service = request.getfixturevalue("runpod")
        hop.config.write_text(f'[targets.runpod]\nkind = "runpod"\napi_url = "{service.url}"\n')
    if "--on modal" in text:
        request.getfixturevalue("modal")
        hop.config.write_text('[targets.modal]\nkind = "modal"\n')
    if "--on kube" in text:
        request.getfixturevalue("pods").with_claim()
        hop.config.write_text(hop.config.read_text().replace("there", "kube"))
    for step in manual.steps(page):
        manual.run(hop, step)


def test_output_is_compared_apart_from_what_varies():
    printed = "gpuhop: job abcdefgh succeeded after 1m03s in /a/b\nloss=1e-05, 3.2 KB"
    assert manual.missing(["loss=0.5,  41 bytes", "gpuhop: job k6hm96ud ... after 0.2s in /c"], printed) == []
    assert manual.missing(["gpuhop: job k6hm96ud failed ..."], printed)
    assert manual.missing(["processes=2"], "processes=1")


def test_the_script_that_handles_the_signal_saves(hop):
    (script,) = blocks(ROOT / "docs/guide/time-limits.md", "python")
    job = hop.start("run", "--", "python", hop.write("train.py", script))
    until(lambda: hop("logs").stdout)
    hop("cancel", job)
    assert (hop.home / "jobs" / job / "out/0/checkpoint").read_text().isdigit()


def test_the_recipes_quote_their_scripts():
    scripts = "".join(path.read_text() for path in ROOT.glob("examples/*/*.py"))
    quoted = blocks(ROOT / "docs/guide/frameworks.md", "python")
    assert quoted
    assert [block for block in quoted if block not in scripts] == []


def test_the_configs_load(hop):
    examples = [block for page in PAGES for block in blocks(page, "toml")]
    for block in examples:
        (hop.config if "[targets." in block else hop.cwd / "gpuhop.toml").write_text(block)
        assert {"local", *re.findall(r"\[targets\.(\w+)", block)} <= {
            each["name"] for each in json.loads(hop("target", "ls", "--json").stdout)
        }


def test_the_demo_shows_a_sweep_a_pruned_search_a_report_and_a_cause(hop):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", ROOT / "examples/demo.sh"], cwd=hop.cwd, env=hop.env, check=True, **streams)
    for part in (
        "(6 of 6 succeeded)",
        " was pruned after ",
        "Best, with the lowest mean val_loss",
        "[python-exception]",
    ):
        assert part in done.stdout
    assert (list(hop.cwd.iterdir()), hop.job_folders()) == ([], [])
