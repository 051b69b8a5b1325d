"""These functions find the script or module that a command will run, and check that it can run."""

import os
import re
import shlex
from typing import Any, List, NamedTuple, Optional, Sequence

from .findings import ERROR, WARNING, Finding

_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_SHELLS = ("sh", "bash", "zsh", "dash")
_PYTHON_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_LAUNCHING_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_PLAIN_LINE = re.compile(r"""[^\n;&|<>()$`*?~{}\[\]#\\]*((>|2>&1|&>)[^\n;&|()$`]*)*""")


class Entry(NamedTuple):
    """An entry point is the script or the module that a command runs."""

    script: Optional[str] = None  # As typed.
    language: Optional[str] = None  # python or shell. None for a file that is executed itself.
    python: Optional[str] = None  # The program that runs it, where that is certain.
    module: Optional[str] = None
    is_certain: bool = True  # Whether the job will surely run it.


def of_command(argv: Sequence[str]) -> Optional[Entry]:
    """Return the entry point of a command, or None if that cannot be told."""
    program, rest = os.path.basename(argv[0]), list(argv[1:])
    if program in _SHELLS:
        rest = _skip_options(rest, r"-[eux]+")
        if rest[:1] == ["-c"]:
            if len(rest) > 2 and rest[1] == "--":
                return _of_line(rest[2])
            return _of_line(rest[1] if len(rest) > 1 else "")
        # A shell also looks for its script on PATH.
        return Entry(rest[0], "shell") if rest and not rest[0].startswith(("-", "+")) else None
    if program == "uv" and rest[:1] == ["run"] and rest[1:] and not rest[1].startswith("-"):
        inner = Entry(rest[1], "python") if rest[1].endswith(".py") and "://" not in rest[1] else of_command(rest[1:])
        return inner._replace(python=None) if inner else None  # uv makes the environment as it starts.
    if _PYTHON.fullmatch(program):
        rest = _skip_options(rest, r"-[uBO]+")
        if rest[:1] == ["-m"] and rest[1:]:
            launched = _launched(rest[2:], argv[0]) if rest[1] in _LAUNCHING_MODULES else None
            return launched or Entry(None, "python", argv[0], rest[1])
        return Entry(rest[0], "python", argv[0]) if rest and not rest[0].startswith("-") else None
    if program in _PYTHON_LAUNCHERS:
        return _launched(rest, argv[0] if program == "torchrun" else None)
    return Entry(argv[0]) if "/" in argv[0] else None


def _skip_options(arguments: List[str], pattern: str) -> List[str]:
    """Return the arguments from the first one that does not match the pattern."""
    for index, argument in enumerate(arguments):
        if not re.fullmatch(pattern, argument):
            return arguments[index:]
    return []


def _launched(arguments: Sequence[str], python: Optional[str]) -> Optional[Entry]:
    """Return the script among the arguments of a launcher such as torchrun."""
    script = next((word for word in arguments if word.endswith(".py") and not word.startswith("-")), None)
    if script is None or {"-m", "--module", "--no-python", "--no_python"}.intersection(arguments):
        return None
    return Entry(script, "python", python)


def _of_line(line: str) -> Optional[Entry]:
    """Return the entry point of a shell line, if the line is one plain command."""
    try:
        argv = shlex.split(re.split(r"\d?>|&>", line)[0]) if _PLAIN_LINE.fullmatch(line) else []
    except ValueError:
        return None
    return of_command(argv) if argv and "=" not in argv[0] else None


def of_job(commands: Sequence[Sequence[str]]) -> List[Entry]:
    """Return the distinct entry points of a job's commands.

    One that only some tasks run is not certain: an earlier task may create it, and the others can succeed.
    """
    found = [of_command(argv) for argv in commands]
    distinct = list(dict.fromkeys(found))
    return [entry._replace(is_certain=len(distinct) == 1) for entry in distinct if entry]


def python_of(entries: Sequence[Sequence[Any]]) -> str:
    """Return the Python that a job's command names, or "" if it names none."""
    programs = (Entry(*entry).python or "" for entry in entries)
    return next((program for program in programs if _PYTHON.fullmatch(os.path.basename(program))), "")


def check(
    entry: Entry, workdir: str, shares_gpus: bool = False, is_sent: bool = False, parses: bool = True
) -> List[Finding]:
    """Check that an entry point exists and can run. Without `parses`, its Python syntax is not checked.

    With `is_sent` the script goes into a snapshot, so a token in it is an error.
    """
    from . import code

    if entry.script is None:
        return []
    name, path = entry.script, os.path.join(workdir, entry.script)
    if not os.path.exists(path):
        on_path = entry.language == "shell" and any(os.path.exists(f"{top}/{name}") for top in os.get_exec_path())
        found = [] if on_path else [missing(name, workdir)]
    else:
        found = []
        source = code.read(path) or b""
        language, first_line = entry.language, source.partition(b"\n")[0]
        if language is None:
            if not os.access(path, os.X_OK) or os.path.isdir(path):
                found.append(
                    Finding(name, ERROR, "not-executable", f"it cannot be executed. Run: chmod +x {shlex.quote(name)}")
                )
            if first_line.startswith(b"#!"):
                if b"python3" in first_line:
                    language = "python"
                elif re.search(rb"sh\b", first_line):
                    language = "shell"
                if language != "shell" and first_line.endswith(b"\r"):
                    found.append(code.crlf(name))
        if language == "python" and (
            not parses or source.startswith(b"PK") or name.endswith(".pyc") or re.search("python2", entry.python or "")
        ):
            language = None
        if re.search(rb"^#SBATCH\s", source, re.MULTILINE) and parses:
            what = "its #SBATCH lines are not read. To have them read, run it with `gpuhop sbatch`"
            found.append(Finding(name, WARNING, "sbatch-lines", what))
        if b"\0" not in source[:4]:
            found += code.check_source(name, source, language, shares_gpus)
    found = [f._replace(severity=ERROR) if f.code == "token" else f for f in found if is_sent or f.code != "token"]
    return found if entry.is_certain else [each._replace(severity=WARNING) for each in found]


def missing(name: str, workdir: str) -> Finding:
    """Return the finding for a script that does not exist."""
    return Finding(name, ERROR, "missing-entry", f"the command runs it, but {workdir} has no such file. Check the name")
