"""This module asks git for the project's commit, in the background."""

import contextlib
import os
import subprocess
from collections.abc import Callable

from ...config import paths
from ...remote.system.files import Json

_TIMEOUT_SECONDS = 2.0


def start_query(folder: str) -> Callable[[], Json | None]:
    """Start `git status`, and return a function that waits for the commit and whether there are edits.

    That function returns None outside a repository, or if git fails or is slow.
    """
    root = paths.nearest(folder, ".git")
    argv = ["git", "--no-optional-locks", "-C", root or "", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"]
    null, git = subprocess.DEVNULL, None
    with contextlib.suppress(OSError):
        git = subprocess.Popen(argv, stdin=null, stdout=subprocess.PIPE, stderr=null) if root else None

    def answer() -> Json | None:
        if git is None:
            return None
        try:
            lines = os.fsdecode(git.communicate(timeout=_TIMEOUT_SECONDS)[0]).splitlines()
        except subprocess.TimeoutExpired:
            git.kill()
            return None
        commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), None)
        return {"commit": commit, "has_edits": any(line[0] != "#" for line in lines)} if commit else None

    return answer
