"""The environment that the user gets on logging in, which is where sites put Slurm and modules."""

import functools
import os
import re
from typing import Dict, List, Tuple

from .commands import NoAnswer, run_command, which
from .errors import GpuhopError

is_remote = False  # Set by the server. Otherwise this process is the client, and has the user's own variables.

_VARIABLE = re.compile(r"(^|/)\$\{?[A-Za-z_]")
_MARK = "gpuhop-environment"
_FROM_CLIENT = re.compile(r"(HOME|USER|LOGNAME|SHELL|PATH|LANG|LC_\w+|TZ|KRB5CCNAME|SLURM_(CONF\w*|CLUSTERS))$")
_SESSION_STATE = ("_", "SHLVL", "PWD", "OLDPWD", "SSH_AUTH_SOCK")


@functools.lru_cache(maxsize=1)
def environment() -> Dict[str, str]:
    seed = {name: value for name, value in os.environ.items() if is_remote or _FROM_CLIENT.match(name)}
    # On standard input, in words that every shell reads alike: tcsh takes -l only by itself.
    script = f"/bin/echo {_MARK}; /usr/bin/env -0; /bin/echo {_MARK}\n"
    try:
        parts = run_command([seed.get("SHELL") or "/bin/sh", "-l"], 60, script, seed).out.split(_MARK + "\n")
    except (GpuhopError, OSError):
        parts = []
    if len(parts) < 3:
        return seed
    pairs = (entry.partition("=") for entry in parts[-2].split("\0") if entry)
    found = {name: value for name, _, value in pairs if name not in _SESSION_STATE}
    # Some profiles start PATH afresh.
    path = found.get("PATH", "").split(":")
    found["PATH"] = ":".join([part for part in seed.get("PATH", "").split(":") if part not in path] + path)
    return found


def adopt() -> None:
    """Over SSH, take it on. A client on this machine keeps its own."""
    if is_remote:
        os.environ.update(environment())


def run(argv: List[str], timeout: float) -> Tuple[int, str]:
    """A program's exit code and all that it said. A login shell is consulted only if it is not on PATH."""
    env = dict(os.environ) if which(argv[0]) else environment()
    program = which(argv[0], env.get("PATH", ""))
    if program is None:
        raise GpuhopError(f"{argv[0]} was not found on {os.uname().nodename}, even in a login shell")
    try:
        answer = run_command([program, *argv[1:]], timeout, env=env)
    except NoAnswer as error:
        return 1, str(error)
    return answer.code, answer.output


def expand(path: str) -> str:
    """An absolute path, from one that may hold ~ and variables such as $SCRATCH."""
    if _VARIABLE.search(path) and not os.path.exists(path):
        adopt()
        path = os.path.expandvars(path)
        if _VARIABLE.search(path):
            raise GpuhopError(f"{path} names a variable that is not set on {os.uname().nodename}")
    if os.path.expanduser(path).startswith("~") and not os.path.exists(path.partition("/")[0]):
        raise GpuhopError(f"{path} names a user whom {os.uname().nodename} does not know")
    return os.path.abspath(os.path.expanduser(path))
