"""Tears a cluster down. It is a process of its own, so that this happens even if the owner is killed."""

import contextlib
import sys

from . import daemons, users
from .cluster import attach
from .commands import run


def main(json_path: str) -> None:
    cluster = attach(json_path)
    sys.stdin.read(1)  # The owner's word, or the end of file that its death causes.
    with contextlib.ExitStack() as steps:  # Last first; one that fails does not stop the others.
        steps.callback(run, "rm", "-rf", "--one-file-system", cluster.root)
        steps.callback(users.remove, cluster)
        for name in daemons.names(cluster):
            steps.callback(daemons.stop, cluster, name)


if __name__ == "__main__":
    main(sys.argv[1])
