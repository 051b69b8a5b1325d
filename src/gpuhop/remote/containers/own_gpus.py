"""Docker's containers are outside a scheduler's job, where its GPU 0 may be another user's. So they get UUIDs."""

import os
from typing import List, Mapping, Sequence

from ..gpus import pool
from .runtime_commands import OWN_GPUS


def by_uuid(found: pool.Pool) -> pool.Pool:
    """Return the pool with each GPU named in the way that means the same to every process."""
    return pool.Pool([gpu._replace(id=gpu.key) for gpu in found.gpus], found.variable, inherited=True)


def filled(argv: Sequence[str], environ: Mapping[str, str]) -> List[str]:
    """Return an engine's command, with the GPUs that the job has on this node in place of `OWN_GPUS`."""
    if OWN_GPUS not in argv:
        return list(argv)
    uuids = ",".join(gpu.key for gpu in pool.discover(environ).gpus)
    # Docker reads the flag as CSV, so a list needs quotes.
    at = argv.index(OWN_GPUS)
    rest = [f"--env={pool.CUDA}={uuids}" if word == f"--env={pool.CUDA}" else word for word in argv[at + 1 :]]
    return [*argv[:at], f'--gpus="device={uuids}"', *rest]


def main(*argv: str) -> None:
    """Run an engine's command on this node."""
    os.execvp(argv[0], filled(argv, os.environ))
