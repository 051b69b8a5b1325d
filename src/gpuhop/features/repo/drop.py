"""These functions remove files from the commits that were never pushed."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...remote.system.errors import GpuhopError
from . import history, rewrite
from .git import Git, literal, terminated
from .history import Change, Version

_BACKUPS = "gpuhop-backup"


class Dropped(NamedTuple):
    """This is the result of `drop`. `before` and `after` are the commits of HEAD."""

    paths: list[str]  # Relative to the repository's root, with the other names that the files have had.
    branch: str | None
    before: str
    after: str
    backup: str
    rewritten: int
    emptied: int
    lost_signatures: int
    copies: list[str]  # Other files of the branch with the same content.
    still_in: list[str]  # Other branches and tags that still contain the files.


def drop(git: Git, typed: Iterable[str]) -> Dropped:
    """Rewrite the unpushed commits without these files or folders, and keep the old commits on a backup branch.

    The files stay on disk.
    """
    wanted = [_relative_to_root(git, path) for path in typed]
    head = git.movable_head()
    tips = history.published_tips(git) + history.ask_remotes(git)
    commits = history.unpushed(git, head, tips)
    # These are the published parents of the unpushed commits.
    bases = sorted({parent for parents in commits.values() for parent in parents} - commits.keys())
    if not commits:
        bases = [head]
    _refuse_published(git, bases, wanted)

    changes = history.changes(git, commits, renames=True)
    sizes = history.sizes(git, (change.after.blob for change in changes if change.after))
    unwanted = _every_version(changes, sizes, wanted)
    for base in bases:
        if published := history.files(git, base) & unwanted:
            raise _published_error(next(iter(published)).path, base, ", its former name,")
    tracked = sorted(each.path for each in history.files(git, head) & unwanted)
    status = git.status()
    for path in tracked:
        if status.get(path, " ")[0] in "MT" and status[path][1] != " ":
            raise GpuhopError(
                f"{path} has a staged version that is neither committed nor on disk, and would be lost. "
                "Commit it or unstage it first"
            )

    result = rewrite.without(git, commits, unwanted)
    after = result.commits[head]
    remaining = {change.after for change in history.changes(git, history.unpushed(git, after, tips)) if change.after}
    if (
        remaining & unwanted
        or git("rev-list", "-1", "--full-history", after, "--", *literal(wanted))
        or history.files(git, after) != history.files(git, head) - unwanted
    ):
        raise GpuhopError("the rewritten commits failed verification, so nothing was changed")

    backup = f"{_BACKUPS}/{(git.branch() or 'detached').replace('/', '-')}-{head[:10]}"
    _move(git, head, after, backup, tracked)
    blobs = {each.blob for each in unwanted if sizes.get(each.blob)}
    return Dropped(
        paths=sorted({each.path for each in unwanted}),
        branch=git.branch(),
        before=head,
        after=after,
        backup=backup,
        rewritten=len(result.commits) - len(result.emptied),
        emptied=len(result.emptied),
        lost_signatures=result.were_signed,
        copies=sorted({each.path for each in remaining if each.blob in blobs}),
        still_in=_refs_containing(git, {change.commit for change in changes if change.after in unwanted}),
    )


def _relative_to_root(git: Git, typed: str) -> str:
    """Convert a path that the user typed to one that is relative to the repository's root.

    git treats a symbolic link as a file, so only the folders above it are resolved.
    """
    folder, name = os.path.split(os.path.abspath(typed))
    path = os.path.relpath(os.path.join(os.path.realpath(folder), name), os.path.realpath(git.root))
    if path.split("/")[0] in (".", "..") or not typed:
        raise GpuhopError(f"'{typed}' is not a file or a folder within {git.root}")
    return path


def _refuse_published(git: Git, bases: list[str], wanted: list[str]) -> None:
    """Raise if the history of the published commits `bases` contains one of the paths."""
    if not bases:
        return
    for path in wanted:
        if commit := git.line("rev-list", "-1", "--full-history", *bases, "--", *literal([path])):
            raise _published_error(path, commit)


def _published_error(path: str, commit: str, aside: str = "") -> GpuhopError:
    """Return the error for a path that is in a published commit."""
    return GpuhopError(
        f"{path}{aside} is in the published commit {commit[:10]}, and published history is never rewritten. "
        f"Nothing was changed. Of a folder, name the new files only. To stop tracking it from now on: "
        f"git rm -r --cached -- {shlex.quote(os.path.join(':', path))}"
    )


def _every_version(changes: list[Change], sizes: dict[str, int], wanted: list[str]) -> set[Version]:
    """Return every version of the files in `wanted`, following edits and renames.

    A copy that is large enough for `check` to report counts too.
    """
    linked: defaultdict[Version, set[Version]] = defaultdict(set)
    first_of_large: dict[str, Version] = {}
    for _, before, after in changes:
        if after:
            size = sizes.get(after.blob, 0)
            related = []
            if before and (size or before.path == after.path):  # To git, any empty file is a rename of any other.
                related.append(before)
            if size > history.MAX_SIZE / 2:
                related.append(first_of_large.setdefault(after.blob, after))
            linked[after].update(related)
            for each in related:
                linked[each].add(after)
    found: set[Version] = set()
    for path in wanted:
        frontier = {each for each in linked if f"{each.path}/".startswith(f"{path}/")}
        if not frontier:
            raise GpuhopError(f"no commit of this branch holds {path}. `gpuhop repo check` lists the large files")
        while frontier:
            found |= frontier
            frontier = {other for each in frontier for other in linked[each]} - found
    return found


def _move(git: Git, head: str, after: str, backup: str, tracked: list[str]) -> None:
    """Create the backup branch, move HEAD and remove the files from the index. Undo that if the last step fails."""
    git("update-ref", f"refs/heads/{backup}", head)
    git("update-ref", "-m", "gpuhop repo drop", "HEAD", after, head)
    try:  # Left in the index, the files would be in the next commit again.
        git("update-index", "--force-remove", "-z", "--stdin", stdin=terminated(tracked))
    except BaseException:
        git("update-ref", "-m", "gpuhop repo drop: undone", "HEAD", head, after)
        git("update-ref", "-d", f"refs/heads/{backup}")
        raise


def _refs_containing(git: Git, commits: set[str]) -> list[str]:
    """Return the branches and tags, other than backups, that contain any of these commits."""
    filters = [f"--contains={commit}" for commit in commits]
    names = git("for-each-ref", "--format=%(refname:lstrip=2)", *filters, "refs/heads", "refs/tags").split()
    return [name for name in names if not name.startswith(f"{_BACKUPS}/")]
