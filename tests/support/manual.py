"""The examples of the manual, and how what they print is compared with what a page shows."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

# What may differ from run to run, and what it may be then. Any other whole number must be as it is shown.
VARYING = {
    r"\.\.\.": ".*",
    r"\b(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{8}\b": r"\w{8}",  # A job's id.
    r"(?<![\w.])/[\w./-]+": r"\S+",  # A path.
    r"\b[\d.]+ (?:bytes|[KMGT]B|[mu]s)\b": r"[\d.]+ \w+",
    r"\b\d[\d.]*(?:[hm]\d+)?[hms]\b": r"\d[\d.hms]+",  # A duration.
    r"\b\d{4}-\d\d-\d\d \d\d:\d\d": r"[\d: -]+",
    r"\b\d+\.[\d.]*\d(?:e[-+]\d+)?": r"\d[\d.,e+-]*",  # A decimal number, or a version.
    r"\b\d+ of \d+ succeeded, \d+ pruned": r"\d+ of \d+ succeeded, \d+ pruned",
    r"(?<=task )\d+|(?<=GPU )\d+|(?<=Attempt )\d+": r"\d+",
    r"(?<=  )\d+(?: x \d+)?(?=  )": r"\d[\d, x]*",  # A cell of a table.
    r"\s+": r"\s+",
}


class Step(NamedTuple):
    """A command, a Python program or a config file, with the output that the page shows for it."""

    language: str
    text: str
    shown: list[str]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def steps(page):
    """Each command of a `console` block, each Python block with any `text` block after it, and each gpuhop.toml."""
    found = []
    for language, text, after in re.findall(r"(?ms)^```(\w+)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", page.read_text()):
        if language == "console":
            for each in re.split(r"(?m)^\$ ", text.replace("\\\n", ""))[1:]:
                command, *shown = each.splitlines()
                found.append(Step(language, command, shown))
        elif (language == "python" and after) or text.startswith("# gpuhop.toml"):
            found.append(Step(language, text, after.splitlines()))
    return found


def as_pattern(line):
    parts = re.split("|".join(f"({each})" for each in VARYING), line.strip())
    replacements = [None, *VARYING.values()]
    pieces = ((part, replacements[at % len(replacements)]) for at, part in enumerate(parts) if part)
    return "".join(replacement or re.escape(part) for part, replacement in pieces)


def missing(shown, printed):
    """The lines that a page shows, and that were not printed in any order."""
    lines = [line.strip() for line in printed.splitlines()]
    return [each for each in shown if each.strip() and not any(re.fullmatch(as_pattern(each), line) for line in lines)]


def run(hop, step):
    """Carry out a step in the project. It may fail only if the page shows that."""
    if step.language == "toml":
        hop.write("gpuhop.toml", step.text)
        return
    argv = (
        ["bash", "-c", step.text] if step.language == "console" else [sys.executable, hop.write("main.py", step.text)]
    )
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(argv, cwd=hop.cwd, env=hop.env, text=True, **streams)
    check(step, done)


def check(step, done):
    transcript = f"$ {step.text}\n{done.stdout}"
    assert done.returncode == 0 or re.search(r"\bfailed\b", "\n".join(step.shown)), transcript
    assert missing(step.shown, done.stdout) == [], transcript
