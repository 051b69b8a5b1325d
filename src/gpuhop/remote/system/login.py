"""These functions provide the environment of the user's login shell, which is where sites put Slurm and modules."""

import functools
import os
import re
from typing import Dict, Optional, Sequence

from .commands import NOT_FOUND, Completed, NoAnswer, run_command, which
from .errors import GpuhopError

is_remote = False  # Set by the server. Otherwise this process is the client, and has the user's own variables.

_VARIABLE = re.compile(r"(^|/)\$\{?[A-Za-z_]")
_MARK = "gpuhop-environment"
_FROM_CLIENT = re.compile(r"(HOME|USER|LOGNAME|SHELL|PATH|LANG|LC_\w+|TZ|KRB5CCNAME|SLURM_(CONF\w*|CLUSTERS))$")
_OF_AN_ENCLOSING_JOB = re.compile(r"SLURM(?!_CONF|_CLUSTERS$|_JWT$)|SRUN_|PMIX?_|GPUHOP_(JOB|TASK|START)$")
_SESSION_STATE = ("_", "SHLVL", "PWD", "OLDPWD", "SSH_AUTH_SOCK")


@functools.lru_cache(maxsize=1)
def environment() -> Dict[str, str]:
    """Return the variables of a login shell or, if it fails, those that it was started with."""
    seed = {name: value for name, value in os.environ.items() if is_remote or _FROM_CLIENT.match(name)}
    if "SLURM_JOB_ID" in seed or "GPUHOP_JOB" in seed:
        seed = {name: value for name, value in seed.items() if not _OF_AN_ENCLOSING_JOB.match(name)}
    # On standard input, in syntax that every shell reads alike: tcsh takes -l only by itself.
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


def user() -> str:
    import pwd

    return pwd.getpwuid(os.getuid()).pw_name


def adopt() -> None:
    """Add the login shell's variables to this process, if it serves a remote client. A local client keeps its own."""
    if is_remote:
        os.environ.update(environment())


def environment_for(program: str) -> Dict[str, str]:
    """Return this process's environment if it has the program, and else the login shell's, which is slow to get."""
    return dict(os.environ) if which(program) else environment()


def run(argv: Sequence[str], timeout: float, text: str = "", env: Optional[Dict[str, str]] = None) -> Completed:
    """Run a short command that a site may provide only in a login shell.

    A program that is missing gives exit code 127, and one that takes too long gives 1.
    """
    env = environment_for(argv[0]) if env is None else env
    program = which(argv[0], env.get("PATH", ""))
    if program is None:
        return Completed(NOT_FOUND, "", f"{argv[0]} was not found on {os.uname().nodename}, even in a login shell")
    try:
        return run_command([program, *argv[1:]], timeout, text, env)
    except NoAnswer as error:
        return Completed(1, "", str(error))


def expand(path: str) -> str:
    """Return the absolute form of a path that may hold ~ and variables such as $SCRATCH."""
    if _VARIABLE.search(path) and not os.path.exists(path):
        adopt()
        path = os.path.expandvars(path)
        if _VARIABLE.search(path):
            raise GpuhopError(f"{path} names a variable that is not set on {os.uname().nodename}")
    if os.path.expanduser(path).startswith("~") and not os.path.exists(path.partition("/")[0]):
        raise GpuhopError(f"{path} names a user whom {os.uname().nodename} does not know")
    return os.path.abspath(os.path.expanduser(path))
