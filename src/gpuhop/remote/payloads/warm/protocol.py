"""An agent and a fork server exchange these messages, on a socket of its own for each task."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from ...jobdir.workspace import OwnCopy


class ForkRequest(NamedTuple):
    """The agent asks for a fork that will become this task."""

    interpreter: List[str]
    mode: str  # script, -m or -c
    arguments: List[str]  # From the script, the module or the code onwards.
    folder: str  # Where the task's line goes with `cd`.
    redirects: Sequence[Tuple[int, str, str]]
    env: Dict[str, Optional[str]]  # The variables that differ from the server's. None unsets one.
    cwd: str
    cpus: Sequence[int]
    copy: Optional[OwnCopy]
    has_input: bool  # Whether the second of its descriptors is its standard input.
    libraries: Optional[List[str]]  # Those that this server's scripts begin by importing.
    left_to_tasks: List[str]  # The server stops importing at the first of these.
    sets: List[str]  # The variables that the script was seen to set.
    preload: Sequence[str]
    learned: Sequence[Tuple[str, Optional[str]]]  # Further modules to import, with their files.
    banned: List[str]  # Libraries whose learned modules are not to be imported.


class Forked(NamedTuple):
    """The fork is ready, and waits for the task's file descriptors."""

    pid: int


class OtherLibraries(NamedTuple):
    """The script begins with other imports than this server has made."""

    libraries: List[str]


class Refused(NamedTuple):
    """The task cannot be forked from this server."""

    reason: str
    must_restart: bool  # Whether the server is of no use any more.
    learned_from: Optional[str]  # The library whose learned module is to blame.
    leave_to_tasks: Optional[str]  # The library that each task must import itself.


class Learned(NamedTuple):
    """A task says, as it ends, what it has imported and which variables it has set."""

    modules: List[Tuple[str, str]]
    sets: List[str]
    large_libraries: List[str]  # Those that --preload would help with.
