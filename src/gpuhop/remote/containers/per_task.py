"""With an image that has no Python, the agent stays outside, and each task gets a container of its own."""

import os
import re
import shlex
from typing import List, Mapping, Sequence

from ..system.spawn import Launch, Spawner
from . import own_gpus, runtime_commands

# All arrives on standard input: that keeps secrets off the command line, and runtimes from recoding arguments.
# An engine carries the two output streams apart, and may reorder them, so they are joined inside.
_RUN_STDIN = 'exec 2>&1; eval "$(cat)"'


def export_script(variables: Mapping[str, str], defaults: Mapping[str, str] = {}) -> str:
    """Return shell code that exports these variables, except those whose names a shell cannot take.

    One that still has its value from `defaults` is exported only if the shell has none of its own.
    """
    lines = []
    for name, value in variables.items():
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            unless_set = f'[ -n "${{{name}:-}}" ] || ' if defaults.get(name) == value else ""
            lines.append(f"{unless_set}export {name}={shlex.quote(value)}\n")
    return "".join(lines)


class WrappingSpawner(Spawner):
    """This spawner starts each program in a new container."""

    def __init__(self, container: runtime_commands.Container, step: Sequence[str]) -> None:
        super().__init__()
        self._container = container
        self._step = step

    def start(self, launch: Launch) -> int:
        import tempfile

        script = export_script(launch.env, self._container.defaults) + f"cd {shlex.quote(launch.cwd)} || exit\n"
        script += f"exec {' '.join(map(shlex.quote, launch.argv))} </dev/null\n"
        command = own_gpus.filled(self._container.command(self._step, _labels(launch.env)), os.environ)
        env = self._container.host_environment(os.environ)
        with tempfile.TemporaryFile() as file:
            file.write(os.fsencode(script))
            file.seek(0)
            argv = [*command, "sh", "-c", _RUN_STDIN]
            return super().start(launch._replace(argv=argv, env=env, cwd="/", input_fd=file.fileno()))

    def clean_up(self, marker_variables: Mapping[str, str]) -> None:
        """Remove the containers of the task that has these marker variables, or else of the whole start."""
        runtime_commands.remove(self._container.runtime, [self._container.label, *_labels(marker_variables)])


def _labels(env: Mapping[str, str]) -> List[str]:
    return [f"gpuhop.task={env['GPUHOP_TASK']}"] if "GPUHOP_TASK" in env else []
