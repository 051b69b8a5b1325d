"""One cluster for many processes. Each user holds a shared lock, and the last to let go tears the cluster down."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from servers import ServerError
from servers.layout import PREFIX
from servers.lifecycle import STATE_PARENT

from . import node
from .cluster import Kube

VARIABLE = "GPUHOP_TEST_KUBE"  # The state folder of a running cluster, to use that one.
RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID") or secrets.token_hex()


@contextlib.contextmanager
def shared() -> Iterator[Kube]:
    node.check_machine()
    given = os.environ.get(VARIABLE)
    root = Path(given) if given else STATE_PARENT / f"kube{hashlib.sha256(RUN.encode()).hexdigest()[:6]}"
    with contextlib.ExitStack() as stack:
        with _turn():
            first = not given and not root.exists()
            if first:
                node.create(root)
            elif not node.is_up(root):
                raise ServerError(f"no cluster is running in {root}")
            users = stack.enter_context(open(root / "users.lock", "a"))
            fcntl.flock(users, fcntl.LOCK_SH)
            stack.callback(leave, root, users)
            kube = Kube(root, stack)
            if first:
                _start_janitor(root)
                node.start(kube)
        yield kube


def leave(root: Path, users: IO[str]) -> bool:
    """Lets go of the lock, and says whether the cluster is gone."""
    fcntl.flock(users, fcntl.LOCK_UN)
    with _turn():
        try:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if os.fstat(users.fileno()).st_nlink:  # Otherwise someone else has done it.
            node.remove(root)
        return True


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Keeps starting, joining and tearing down apart."""
    with open(PREFIX / "kubernetes.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _start_janitor(root: Path) -> None:
    with open(root / "users.lock") as users, open(root / "logs" / "janitor.log", "w") as log:
        subprocess.run(
            ["setsid", "--fork", sys.executable, "-m", f"{__package__}.janitor", root],
            cwd=Path(__file__).parents[1],
            stdin=users,
            stdout=log,
            stderr=log,
            check=True,
        )
