"""Tears a cluster down if its last user is killed. Standard input is the users' lock file."""

import fcntl
import sys
from pathlib import Path

from .sharing import leave


def main(root: Path) -> None:
    while True:
        fcntl.flock(sys.stdin, fcntl.LOCK_EX)
        if leave(root, sys.stdin):
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]))
