"""These functions find and fetch the branch that a fork follows."""

import os
import re
from typing import NamedTuple

from ...remote.system.errors import GpuhopError
from . import history, urls
from .git import Git


class Upstream(NamedTuple):
    """An `Upstream` is a branch that has been fetched."""

    name: str  # Safe to show, and to put in a commit's message.
    commit: str


def fetch(git: Git, typed: str) -> Upstream:
    """Fetch the upstream branch. `typed` is a remote, REMOTE/BRANCH, or a URL or path."""
    git.secrets += urls.secrets(typed)
    remotes = git("remote").split()
    remote = max((each for each in remotes if f"{typed}/".startswith(f"{each}/")), key=len, default=None)
    if remote is None and ":" not in typed and not os.path.exists(typed):
        raise GpuhopError(
            f"there is no remote '{typed}'. The remotes are: {', '.join(remotes) or 'none'}. "
            "Name one, or run: git remote add upstream URL"
        )
    if remote:
        source = remote
        branch = typed[len(remote) + 1 :] or _default_branch(git, source)
    else:
        source = os.path.abspath(typed) if os.path.exists(typed) else typed
        branch = _default_branch(git, source)
    ref = f"refs/remotes/{remote}/{branch}" if remote else history.FETCHED
    git("fetch", "--quiet", "--no-recurse-submodules", "--", source, f"+refs/heads/{branch}:{ref}")
    commit = git.line("rev-parse", "--verify", ref)
    if remote and git.maybe("grep", "--quiet", "filter=lfs", commit, "--", "*.gitattributes") is not None:
        git.maybe("lfs", "fetch", remote, commit)  # A checkout would ask only the fork, which may lack the files.
    return Upstream(f"{remote}/{branch}" if remote else f"{branch} of {urls.clean(typed)}", commit)


def _default_branch(git: Git, source: str) -> str:
    """Ask a remote for its default branch.

    The local copy of its HEAD is of no use: a remote that was added by hand has none, and a clone's is never updated.
    """
    if found := re.search(r"^ref: refs/heads/(\S+)\tHEAD$", git("ls-remote", "--symref", "--", source, "HEAD"), re.M):
        return found[1]
    raise GpuhopError(f"{git.masked(source)} has no default branch. Name one: gpuhop repo sync REMOTE/BRANCH")
