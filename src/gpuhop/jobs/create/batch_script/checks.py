"""These checks read a batch script's commands before it is submitted."""

import os
import re
from collections.abc import Iterator

from ....remote.batch_script import request, step
from ....remote.checks import code, shell_commands
from ....remote.checks.findings import ERROR, WARNING, Finding
from ....remote.jobdir.spec import Settings
from ....remote.system.errors import GpuhopError
from ..workspace import Workspace
from .resolve import Resolved

_ABSOLUTE = re.compile(r"/|~|\$\{?(HOME|SCRATCH|WORK|PROJECT|[A-Z_]*SCRATCH)\b")
_REDIRECTION = re.compile(r"\d*[<>]")


def check(resolved: Resolved, settings: Settings, place: Workspace) -> list[Finding]:
    script = resolved.script
    commands = list(_commands(os.fsdecode(script.text)))
    shares_gpus = (settings.gpus is None or settings.gpus > (settings.gpus_per_task or 1)) and bool(script.array)
    found = []
    for finding in code.check_source(script.path, script.text, "shell", shares_gpus):
        if finding.code == "token" and place.snapshot:
            found.append(finding._replace(severity=ERROR))
        elif finding.code == "fixed-gpu" and not resolved.has_own_allocation:
            found.append(finding)
    if place.snapshot:
        found += _leaves_snapshot(resolved, commands, place)
    if not resolved.has_own_allocation or settings.image:
        found += _unsupported_steps(resolved, commands)
        found += _other_slurm_commands(resolved, commands)
    return list(dict.fromkeys(found))


def _commands(text: str) -> Iterator[list[str]]:
    """Yield the program and the arguments of each simple command."""
    for words in shell_commands.split(text):
        texts = [word.text for word in words]
        if (program := shell_commands.program_index(texts)) is not None:
            yield texts[program:]


def _leaves_snapshot(resolved: Resolved, commands: list[list[str]], place: Workspace) -> list[Finding]:
    changes = [f"`{' '.join(words[:2])}`" for words in commands if _is_absolute_cd(words)]
    if os.path.isabs(place.workdir) and "chdir" in resolved.script.directives:
        changes.insert(0, f"--chdir={place.workdir}")
    if not changes:
        return []
    what = (
        f"with {changes[0]} it leaves its snapshot, and runs whatever is in that folder on {resolved.target.name}. "
        "To run the code that you submit, remove that, or use cd $SLURM_SUBMIT_DIR"
    )
    return [Finding(resolved.script.path, WARNING, "leaves-snapshot", what)]


def _is_absolute_cd(words: list[str]) -> bool:
    return words[0] in ("cd", "pushd") and (len(words) == 1 or bool(_ABSOLUTE.match(words[1].lstrip("\"'"))))


def _unsupported_steps(resolved: Resolved, commands: list[list[str]]) -> Iterator[Finding]:
    """Yield an error for each `srun` that needs Slurm itself."""
    tasks = request.of(resolved.script.directives).tasks_per_node
    for program, *arguments in commands:
        if os.path.basename(program) == "srun":
            try:
                parsed = step.parse([word for word in arguments if not _REDIRECTION.match(word)])
                step.check_ranks(parsed, 1 if parsed.options.get("ntasks") == "1" else tasks)
            except GpuhopError as error:
                what = f"it has no Slurm job of its own here, where {error}. Change that, or give it one with --on"
                yield Finding(resolved.script.path, ERROR, "needs-slurm", what)


def _other_slurm_commands(resolved: Resolved, commands: list[list[str]]) -> list[Finding]:
    """Warn of commands that would look for the script's job at Slurm. They may never be reached."""
    names = sorted({os.path.basename(words[0]) for words in commands} & {"sbatch", "scancel", "squeue"})
    what = f"it calls {' and '.join(names)}, and has no Slurm job of its own here: its $SLURM_JOB_ID is made up"
    return [Finding(resolved.script.path, WARNING, "needs-slurm", what)] if names else []
