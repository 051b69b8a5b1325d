"""This module runs the `--setup` commands in bash, and collects what they export."""

import os
from typing import Callable, List, Optional, Sequence

from ..system import conda, modules
from ..system.capture import Capture
from ..system.commands import run_command
from ..system.loop import Loop
from ..system.spawn import Environment, Launch, Spawner

# The variables come back through a pipe, not a file, since secrets are among them. They are sent at the
# end and on exit, because the commands may set a trap of their own, or leave early.
_SCRIPT = r"""
exec 99>&1 >&2
__gpuhop_report() { printf "\0" >&99; command -p env -0 >&99; }
__gpuhop_commands=("$@"); set --; __gpuhop_done=0
trap '[ $? != 0 -o $((__gpuhop_done + 1)) -lt ${#__gpuhop_commands[@]} ] || __gpuhop_report' EXIT
set -e
for __gpuhop_next in "${__gpuhop_commands[@]}"; do eval "$__gpuhop_next"; __gpuhop_done=$((__gpuhop_done + 1)); done
__gpuhop_report
"""
_SHELL_STATE = ("_", "PWD", "OLDPWD")


def run(
    loop: Loop,
    spawner: Spawner,
    commands: Sequence[str],
    launch: Launch,
    done: Callable[[int, Optional[Environment]], None],
) -> None:
    """Start the commands in one bash. `done` gets the exit code and, after a success, the environment."""

    def ended(code: int, exports: bytes) -> None:
        done(code, _exported(code, os.fsdecode(exports)))

    Capture(loop, spawner, launch._replace(argv=_argv(commands)), ended)


def environment_after(commands: Sequence[str], env: Environment, timeout: float) -> Optional[Environment]:
    """Run the commands to their end. Return the environment that they leave, or None if they fail."""
    if not commands:
        return env
    done = run_command(_argv(commands), timeout, env=dict(env, SHLVL="1"))
    return _exported(done.code, done.out)


def _argv(commands: Sequence[str]) -> List[str]:
    return [
        "bash",
        "-c",
        modules.shell_functions(commands) + conda.shell_functions(commands) + _SCRIPT,
        "setup",
        *commands,
    ]


def _exported(code: int, exports: str) -> Optional[Environment]:
    pairs = (entry.partition("=") for entry in exports.split("\0")[1:] if entry)
    env = {name: value for name, _, value in pairs if name not in _SHELL_STATE}
    return env if not code and "\0" in exports else None
