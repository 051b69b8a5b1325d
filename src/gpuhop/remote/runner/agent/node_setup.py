"""This module lists what prepares a node for its tasks: the target's setup, the Python environment, and `--setup`."""

import os
import re
import shlex
import sys
from typing import List

from ...checks import command_text, entry_points
from ...checks.package_commands import ACTIVATES, INSTALLS, MAKES_ENVIRONMENT
from ...jobdir import paths, workspace
from ...python_env import sampler
from ...system import formatting
from ...system.causes import Cause
from ...system.errors import GpuhopError
from ...system.files import read_bytes
from .. import messages
from ..messages import AgentConfig

_BUILD_FAILED, _SAMPLER_FAILED = 87, 88
_ERROR = re.compile(r"\W*(?:error|critical|\w+Error|No solution|Failed to)\b", re.IGNORECASE)


def commands(config: AgentConfig) -> List[str]:
    """Return the commands for one bash, in order."""
    settings = config.settings
    # With an image, the target's setup has already run, outside it.
    of_target = [] if settings.image else list(settings.target_setup)
    own = list(settings.setup)
    if config.job.script and "MODULESHOME" in os.environ and not settings.image:
        of_target.insert(0, "if declare -F module >/dev/null; then export -f module; fi")  # The setup's bash has it.
    if config.task_container:
        if config.job.python_env:
            raise GpuhopError("--python-env and --pip need an image that has Python 3.6 or later")
        if config.job.sampler_env:
            raise GpuhopError("--sampler tpe needs an image that has Python")
        return own
    image = settings.image or settings.pod_image or ""
    build = _runner_command(config, "python-env", config.folder, image)
    activate = (
        [f'__gpuhop_exports=$({build}) || exit {_BUILD_FAILED}; eval "$__gpuhop_exports"']
        if config.job.python_env
        else []
    )
    # In an image, pip by itself installs into a folder that each node has of its own.
    shares_python = not image or bool(activate) or any(map(ACTIVATES.search, of_target + own))
    of_target, own = _taking_turns(config, of_target, shares_python), _taking_turns(config, own, shares_python)
    return [*of_target, *activate, *own, *_finding_optuna(config, image)]


def failure(config: AgentConfig, code: int) -> messages.Failed:
    """Return the message for commands that have ended with this code."""
    if (code == _BUILD_FAILED and config.job.python_env) or (code == _SAMPLER_FAILED and config.job.sampler_env):
        log = os.fsdecode(read_bytes(f"{config.folder}/{paths.setup_log(config.start, config.node)}"))
        what = "the Python environment" if code == _BUILD_FAILED else "an environment with Optuna, for --sampler tpe,"
        return messages.Failed(f"{what} could not be built: {_first_error(log)}", Cause.PYTHON_ENV_FAILED)
    return messages.Failed(formatting.setup_failure(code), Cause.SETUP_FAILED)


def _finding_optuna(config: AgentConfig, image: str) -> List[str]:
    """Return the command that exports the Python of TPE's helper, if the job has one."""
    if not config.job.sampler_env:
        return []
    find = _runner_command(
        config, "sampler-python", config.folder, image, entry_points.python_of(config.settings.entries)
    )
    on_failure = ":" if config.job.sampler_env_is_optional else f"exit {_SAMPLER_FAILED}"
    return [f"{sampler.VARIABLE}=$({find}) || {on_failure}; export {sampler.VARIABLE}"]


def _taking_turns(config: AgentConfig, typed: List[str], shares_python: bool) -> List[str]:
    """Return the commands, with a lock around each that would race with itself on another node."""
    workdir = workspace.workdir(config.folder, config.job)
    hold = _runner_command(config, "setup-turn", workspace.root(config.folder), workdir)
    take = f"exec 98< <(exec {hold} $$); read -r __gpuhop_holder <&98; exec 98<&-"
    result = []
    for command in typed:
        texts = command_text.of_shell([command], workdir)
        races = command_text.search(MAKES_ENVIRONMENT, texts) or (
            shares_python and command_text.search(INSTALLS, texts)
        )
        result.append(f'{take}; eval {shlex.quote(command)}; kill "$__gpuhop_holder"' if races else command)
    return result


def _runner_command(config: AgentConfig, *arguments: str) -> str:
    return " ".join(map(shlex.quote, [sys.executable, "-I", "-S", f"{config.folder}/{paths.RUNNER}", *arguments]))


def _first_error(log: str) -> str:
    """Return a few lines of the last installer's output: from its first error, or else its last ones."""
    lines = [line.strip()[:300] for line in log.rpartition("\n+ ")[2].split("\n") if line.strip()]
    first = next((number for number, line in enumerate(lines) if _ERROR.match(line)), max(len(lines) - 2, 0))
    return " / ".join(lines[first : first + 3])
