"""The commits that no remote has, and the files that they bring."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ...model.log import log
from ...remote.system.errors import GpuhopError
from .git import Git, ended

FETCHED = "refs/gpuhop/upstream"  # What `sync` took from an address, which has no remote's name.
MAX_SIZE = 100 << 20  # GitHub refuses a larger file, and warns above half of it.
_TIMEOUT_SECONDS = 15.0


class Version(NamedTuple):
    path: str
    blob: str


class Change(NamedTuple):
    commit: str
    before: Version | None
    after: Version | None


def published_tips(git: Git) -> list[str]:
    """As of the last fetch or push."""
    tips = git("for-each-ref", "--format=%(objectname)", "refs/remotes", FETCHED).split()
    if os.path.exists(shallow := git.own_file("shallow")):  # Where a clone was cut off, it came from elsewhere.
        with open(shallow) as file:
            tips += file.read().split()
    return tips


def ask_remotes(git: Git) -> list[str]:
    """Their tips now. A push by address, or from a clone of one branch, leaves no trace here."""
    tips = []
    unattended = git.scratch(GIT_TERMINAL_PROMPT="0")
    for remote in git("remote").split():
        try:
            tips += unattended("ls-remote", "--heads", "--tags", "--", remote, timeout=_TIMEOUT_SECONDS).split()[::2]
        except GpuhopError as error:
            log.warning(f"going by the last fetch from {remote}, which cannot be asked. {error}")
    return list(sizes(git, tips))


def unpushed(git: Git, head: str, tips: Iterable[str]) -> dict[str, list[str]]:
    """Each commit's parents, oldest commit first."""
    lines = git("rev-list", "--topo-order", "--reverse", "--parents", "--stdin", feed=_range(head, tips)).splitlines()
    return {commit: parents for commit, *parents in map(str.split, lines)}


def objects_to_push(git: Git, head: str, tips: Iterable[str]) -> list[str]:
    return git("rev-list", "--objects", "--no-object-names", "--stdin", feed=_range(head, tips)).split()


def changes(git: Git, commits: Iterable[str], renames: bool = False) -> list[Change]:
    """A merge is compared with each of its parents."""
    options = ["--stdin", "-r", "-m", "--root", "-z", "--no-abbrev", "-M" if renames else "--no-renames"]
    fields = iter(git.fields("diff-tree", *options, feed=ended(commits, "\n")))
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
    entries = (entry.partition("\t") for entry in git.fields("ls-tree", "-r", "-z", commit))
    return {Version(path, facts.split()[2]) for facts, _, path in entries}


def sizes(git: Git, objects: Iterable[str]) -> dict[str, int]:
    """Of those that are here."""
    offline = git.scratch(GIT_NO_LAZY_FETCH="1")
    lines = offline("cat-file", "--batch-check=%(objectname) %(objectsize)", feed=ended(set(objects), "\n"))
    return {name: int(size) for name, size in map(str.split, lines.splitlines()) if size.isdigit()}


def _range(head: str, tips: Iterable[str]) -> str:
    return ended([head, *(f"^{tip}" for tip in tips)], "\n")
