"""An attached client's programs run in the job's folder, variables and container."""

import os
import shlex
import subprocess
import tempfile
from typing import Any, Callable, Dict, List, Optional, Tuple

from ..containers import own_gpus, per_task, runtime_commands
from ..jobdir import workspace
from ..system.commands import which
from .address import AttachConfig

# The user's aliases, and then the job's own variables again.
_BASHRC = """
__gpuhop=$(export -p)
{own}
eval "$__gpuhop" 2>/dev/null; unset __gpuhop PROMPT_COMMAND
PS1='\\[\\e[1;35m\\](gpuhop {job})\\[\\e[0m\\] \\W \\$ '
"""
_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")


class ExecContext:
    """This starts programs as the job would. It has a private temporary folder for their files."""

    def __init__(self, config: AttachConfig) -> None:
        self.job: str = config.job_id
        self.workdir: str = config.workdir
        self.private = tempfile.mkdtemp(prefix=f"gpuhop-room-{self.job}-", dir="/tmp")
        self.is_wrapped = bool(config.task_container)
        self._config = config
        self.env: Dict[str, str] = dict(config.env, PS1=f"(gpuhop {self.job}) $ ")
        self.env.pop("PROMPT_COMMAND", None)
        self.env.setdefault("LANG", "C.UTF-8")
        home = self.env.setdefault("HOME", os.environ.get("HOME", "/"))
        if home == "/" or not os.access(home, os.W_OK):
            self.env["HOME"] = f"{workspace.root(config.folder)}/home"
            os.makedirs(self.env["HOME"], exist_ok=True)
        # An image gets the host's home, whose start-up file is about the host's software.
        own = "" if config.is_in_image else "[ ! -r ~/.bashrc ] || . ~/.bashrc"
        self._bashrc = self.write("bashrc", _BASHRC.format(own=own, job=self.job))

    def write(self, name: str, text: str) -> str:
        """Write a file in the private folder, and return its path."""
        path = f"{self.private}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(os.fsencode(text))
        return path

    def find(self, program: str) -> Optional[str]:
        """Return a program's path on the job's PATH, or None."""
        return which(program, self.env.get("PATH", os.defpath))

    def shell(self) -> List[str]:
        """Return the command for an interactive shell: bash if there is one, or else sh."""
        if self.is_wrapped:
            return ["sh", "-c", 'command -v bash >/dev/null && exec bash --rcfile "$0"; exec sh', self._bashrc]
        return ["bash", "--rcfile", self._bashrc] if self.find("bash") else ["sh"]

    def known_terminal(self, name: str) -> str:
        """Return this terminal type if terminfo has it, or else an xterm.

        Images know few terminals, and editors refuse one that they do not know.
        """
        if self.is_wrapped:
            return "xterm"
        tops = [*_TERMINFO, self.env.get("TERMINFO", ""), f"{self.env['HOME']}/.terminfo"]
        for term in filter(None, (name, "xterm-256color")):
            letters = (term[0], f"{ord(term[0]):x}")
            if any(os.path.exists(f"{top}/{letter}/{term}") for top in tops for letter in letters):
                return term
        return "xterm"

    def start(
        self, argv: List[str], more: Dict[str, str], take_terminal: Optional[Callable[[], None]] = None, **streams: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a program in a new session, with `more` added to the job's variables."""
        env, cwd = dict(self.env, **more), self.workdir
        if self.is_wrapped:
            argv, env, cwd = self._wrapped(argv, env, bool(take_terminal))
        return subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, preexec_fn=take_terminal, **streams)

    def _wrapped(
        self, argv: List[str], env: Dict[str, str], has_terminal: bool
    ) -> Tuple[List[str], Dict[str, str], str]:
        """Return the command, environment and folder that run a program in a container.

        In an image with no Python, each program gets a container of its own, as each task does.
        """
        container, step = self._config.task_container, list(self._config.launch_prefix)
        assert container
        lines = ['rm "$0"', per_task.export_script(env, container.defaults), f"cd {shlex.quote(self.workdir)} || exit"]
        script = self.write(os.urandom(4).hex(), "\n".join([*lines, "exec " + " ".join(map(shlex.quote, argv))]))
        command = own_gpus.filled(container.command(step + ["--pty"] if step and has_terminal else step), os.environ)
        if has_terminal and container.runtime in runtime_commands.ENGINES:
            command.insert(command.index("--interactive"), "--tty")
        return [*command, "sh", script], container.host_environment(os.environ), "/"
