"""These functions list the commits that no remote has, and the files that those commits change."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ...model.log import log
from ...remote.system.errors import GpuhopError
from .git import Git, terminated

FETCHED = "refs/gpuhop/upstream"  # Where `sync` stores what it fetched from a URL that is no named remote.
MAX_SIZE = 100 << 20  # GitHub refuses a larger file, and warns above half of it.
_TIMEOUT_SECONDS = 15.0


class Version(NamedTuple):
    """A `Version` is a file's path with one particular content."""

    path: str
    blob: str


class Change(NamedTuple):
    """A `Change` is what one commit did to one file. `before` is None if it was added, and `after` if deleted."""

    commit: str
    before: Version | None
    after: Version | None


def published_tips(git: Git) -> list[str]:
    """Return the tips of published history, as of the last fetch or push."""
    tips = git("for-each-ref", "--format=%(objectname)", "refs/remotes", FETCHED).split()
    if os.path.exists(shallow := git.git_path("shallow")):  # A shallow clone's oldest commits came from a remote.
        with open(shallow) as file:
            tips += file.read().split()
    return tips


def ask_remotes(git: Git) -> list[str]:
    """Ask each remote for its current tips, and return those that exist locally.

    A push to a URL, or from a clone of one branch, updates no remote-tracking ref.
    """
    tips = []
    unattended = git.scratch(GIT_TERMINAL_PROMPT="0")
    for remote in git("remote").split():
        try:
            tips += unattended("ls-remote", "--heads", "--tags", "--", remote, timeout=_TIMEOUT_SECONDS).split()[::2]
        except GpuhopError as error:
            log.warning(f"going by the last fetch from {remote}, which cannot be asked. {error}")
    return list(sizes(git, tips))


def unpushed(git: Git, head: str, tips: Iterable[str]) -> dict[str, list[str]]:
    """Map each commit that `head` has and the tips lack to its parents, oldest commit first."""
    lines = git("rev-list", "--topo-order", "--reverse", "--parents", "--stdin", stdin=_range(head, tips)).splitlines()
    return {commit: parents for commit, *parents in map(str.split, lines)}


def objects_to_push(git: Git, head: str, tips: Iterable[str]) -> list[str]:
    """Return the ids of the objects that `head` has and the tips lack."""
    return git("rev-list", "--objects", "--no-object-names", "--stdin", stdin=_range(head, tips)).split()


def changes(git: Git, commits: Iterable[str], renames: bool = False) -> list[Change]:
    """Return the changes that these commits make. A merge is compared with each of its parents."""
    options = ["--stdin", "-r", "-m", "--root", "-z", "--no-abbrev", "-M" if renames else "--no-renames"]
    fields = iter(git.fields("diff-tree", *options, stdin=terminated(commits, "\n")))
    found, commit = [], ""
    for field in fields:
        if not field.startswith(":"):
            commit = field
            continue
        _, _, old, new, letter = field.split()
        before = Version(next(fields), old)
        after = Version(next(fields) if letter[0] == "R" else before.path, new)
        found.append(Change(commit, None if letter == "A" else before, None if letter == "D" else after))
    return found


def files(git: Git, commit: str) -> set[Version]:
    """Return every file of a commit."""
    entries = (entry.partition("\t") for entry in git.fields("ls-tree", "-r", "-z", commit))
    return {Version(path, info.split()[2]) for info, _, path in entries}


def sizes(git: Git, objects: Iterable[str]) -> dict[str, int]:
    """Return the size of each of these objects that exists locally."""
    offline = git.scratch(GIT_NO_LAZY_FETCH="1")
    lines = offline("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=terminated(set(objects), "\n"))
    return {name: int(size) for name, size in map(str.split, lines.splitlines()) if size.isdigit()}


def _range(head: str, tips: Iterable[str]) -> str:
    """Return the input with which `rev-list --stdin` selects what `head` has and the tips lack."""
    return terminated([head, *(f"^{tip}" for tip in tips)], "\n")
