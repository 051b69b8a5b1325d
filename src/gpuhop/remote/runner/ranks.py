"""Each rank that `srun` starts passes through a shell shim, which applies its slot's settings and then `exec`s.

The agent on each node leaves the shim a script for each rank, on local disk and readable only by its owner. The shim
leaves its process id there in return, since an agent in a rootless container cannot read another's variables.
"""

import os
import shlex
from typing import List, Sequence, Set

from ..system import processes
from ..system.files import list_folder, read_bytes

_SHIM = """
set -- "$1$SLURMD_NODENAME/$SLURM_LOCALID" "$2"
(read -r stat </proc/$$/stat && printf '%s\\n' "$stat" >"$1.stat") 2>/dev/null
"""
_AWAIT_OTHERS = """
: >"$1.here"
count() { echo $#; }
until [ "$(count "${1%/*}"/*.here)" -ge "$2" ]; do sleep 0.05 2>/dev/null || sleep 1; done
"""


def shim(owner: str, together: int = 1) -> List[str]:
    """Return the command that `srun` runs for each rank. It begins once that many have arrived on its node."""
    script = _SHIM + (_AWAIT_OTHERS if together > 1 else "") + '. "$1"'
    return ["sh", "-c", script, "gpuhop", folder(owner, ""), str(together)]


def folder(owner: str, node: str) -> str:
    """Return the node-local folder that holds the ranks' scripts and process ids."""
    return f"/tmp/gpuhop-ranks-{owner}-{node}"


def running(node_folder: str) -> Set[int]:
    """Return the process ids of the node's ranks that have not ended."""
    names = (name for name in list_folder(node_folder) if name.endswith(".stat"))
    started = filter(None, (processes.parse_stat(read_bytes(f"{node_folder}/{name}")) for name in names))
    living = ((rank, processes.look_up(rank.pid)) for rank in started)
    return {rank.pid for rank, process in living if process and process.born == rank.born}


def script(argv: Sequence[str], exports: str, cwd: str, log: str, cpus: Sequence[int]) -> bytes:
    """Return the script that the shim sources to run one rank."""
    lines = [f"exec </dev/null >>{shlex.quote(log)} 2>&1", exports, f"cd {shlex.quote(cwd)} || exit"]
    lines.append("set -- " + " ".join(map(shlex.quote, argv)))
    if cpus:
        lines += [
            f'command -v taskset >/dev/null && exec taskset -c {",".join(map(str, cpus))} "$@"',
            "echo 'gpuhop: there is no taskset here, so this rank is not bound to its cores'",
        ]
    return os.fsencode("\n".join([*lines, 'exec "$@"\n']))
