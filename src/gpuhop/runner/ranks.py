"""Ranks that `srun` starts. Each passes through a shell shim that takes on its slot and then `exec`s.

The agent on each node leaves the shim a script for each rank, on local disk and for its owner's eyes only.
"""

import os
import shlex
from typing import List, Mapping, Sequence

from .wrapping import export_script

_SHIM = '. "$1$SLURMD_NODENAME/$SLURM_LOCALID"'


def shim(owner: str) -> List[str]:
    return ["sh", "-c", _SHIM, "gpuhop", folder(owner, "")]


def folder(owner: str, node: str) -> str:
    return f"/tmp/gpuhop-ranks-{owner}-{node}"


def script(argv: Sequence[str], env: Mapping[str, str], cwd: str, log: str, cpus: Sequence[int]) -> bytes:
    lines = [f"exec </dev/null >>{shlex.quote(log)} 2>&1", export_script(env), f"cd {shlex.quote(cwd)} || exit"]
    lines.append("set -- " + " ".join(map(shlex.quote, argv)))
    if cpus:
        lines += [
            f'command -v taskset >/dev/null && exec taskset -c {",".join(map(str, cpus))} "$@"',
            "echo 'gpuhop: there is no taskset here, so this rank is not bound to its cores'",
        ]
    return os.fsencode("\n".join([*lines, 'exec "$@"\n']))
