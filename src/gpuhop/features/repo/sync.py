"""These functions update a branch from its upstream.

The update is made in a scratch checkout first, so that a conflict leaves nothing to undo.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from ...remote.system.errors import GpuhopError
from . import history, upstream
from .git import Git, literal, terminated

_SCRATCH_IDENTITY = {f"GIT_{role}_{field}": "gpuhop" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}


class Synced(NamedTuple):
    """This is the result of `sync`. `before` and `after` are the commits of HEAD."""

    ok: bool
    branch: str
    upstream: str
    before: str
    after: str
    commits: int  # How many upstream had that the branch lacked.
    conflicts: list[str]
    conflicts_with: str | None = None  # "commits" or "uncommitted work"
    needs_force: bool = False  # The rebase replaced commits that were pushed.


class _Trees(NamedTuple):
    """These two git trees record uncommitted work. `disk` has the edits of only the files that are about to change."""

    staged: str
    disk: str


class _Conflict(Exception):
    """These paths conflict with upstream. `side` says whether in commits or in uncommitted work."""

    def __init__(self, paths: list[str], side: str) -> None:
        self.paths, self.side = paths, side


def sync(git: Git, typed: str, rebase: bool) -> Synced:
    """Merge upstream into the current branch, or rebase onto it, and keep uncommitted work.

    `typed` names the upstream, as for `upstream.fetch`. A conflict is reported in the result, and changes nothing.
    """
    head, branch = git.movable_head(), git.branch()
    if branch is None:
        raise GpuhopError("HEAD is detached, so there is no branch to update. Run: git switch BRANCH")
    source = upstream.fetch(git, typed)
    count = int(git("rev-list", "--count", f"{head}..{source.commit}"))
    result = Synced(True, branch, source.name, head, head, count, [])
    if not count:
        return result
    if not git.maybe("merge-base", head, source.commit):
        raise GpuhopError(
            f"{branch} and {source.name} have no commit in common. In a shallow clone, run: git fetch --unshallow"
        )
    if rebase and (merge := _merge_with_own_changes(git, source.commit, head)):
        raise GpuhopError(f"a rebase would lose the changes that were made in the merge {merge}. Leave out --rebase")
    try:
        with git.scratch_folder() as folder, _checkout(git, f"{folder}/checkout", head) as scratch:
            with _conflicts(scratch, "commits"):
                if rebase:
                    scratch("rebase", "--no-autosquash", source.commit)
                else:
                    scratch("merge", "--ff", "--no-edit", "-m", f"Merge {source.name} into {branch}", source.commit)
            after = scratch.line("rev-parse", "HEAD")
            disk = git.scratch(GIT_INDEX_FILE=f"{folder}/index")
            shutil.copy2(git.git_path("index"), f"{folder}/index")  # git needs its mtime to detect recent edits.
            old = _record_work(git, disk, list(_differences(git, head, after)))
            _move(git, disk, head, after, old, _replay_work(scratch, head, old))
    except _Conflict as conflict:
        return result._replace(ok=False, conflicts=conflict.paths, conflicts_with=conflict.side)
    replaced = history.unpushed(git, head, [after]).keys()
    needs_force = not replaced <= history.unpushed(git, head, history.published_tips(git)).keys()
    return result._replace(after=after, needs_force=needs_force)


def _merge_with_own_changes(git: Git, base: str, head: str) -> str | None:
    """Return a merge that adds or deletes a file which none of its parents did, or None.

    A rebase drops merges, and so would lose that change.
    """
    for merge in git("rev-list", "--merges", "--abbrev-commit", f"{base}..{head}").split():
        fields = git.fields("diff-tree", "-r", "-c", "-z", "--name-status", "--no-commit-id", merge)
        if any(set(letters) in ({"A"}, {"D"}) for letters in fields[::2]):
            return os.fsdecode(merge)
    return None


@contextlib.contextmanager
def _checkout(git: Git, folder: str, commit: str) -> Iterator[Git]:
    """Check out a commit in a temporary worktree, and yield a `Git` for it."""
    quiet = git.scratch(GIT_LFS_SKIP_SMUDGE="1")
    try:
        quiet("worktree", "add", "--detach", folder, commit)
        yield quiet.scratch(folder)
    finally:
        quiet.maybe("worktree", "remove", "--force", folder)


@contextlib.contextmanager
def _conflicts(scratch: Git, side: str) -> Iterator[None]:
    """Turn an error of git into a `_Conflict` if it left unmerged paths."""
    try:
        yield
    except GpuhopError as error:
        if paths := scratch.fields("diff", "--name-only", "-z", "--diff-filter=U"):
            raise _Conflict(paths, side) from None
        raise GpuhopError(f"nothing was changed. {error}") from None


def _differences(git: Git, old: str, new: str) -> dict[str, str]:
    """Return git's status letter for each path that differs between two trees."""
    fields = git.fields("diff-tree", "-r", "-z", "--name-status", "--no-renames", old, new)
    return dict(zip(fields[1::2], fields[::2], strict=True))


def _record_work(git: Git, disk: Git, changing: list[str]) -> _Trees:
    """Record the index and the edits on disk as trees. `disk` uses a copy of the index.

    An untracked or ignored file counts as an edit if upstream has a file of the same name.
    """
    index = disk.line("write-tree")
    edited, tracked = git.status(), set(git.fields("ls-files", "-z"))
    paths = [
        path
        for path in changing
        if path in edited or (path not in tracked and _is_file(git, path) and not _files_above(git, path))
    ]
    disk("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=terminated(paths))
    disk.maybe("update-index", "-q", "--refresh")
    return _Trees(index, disk.line("write-tree"))


def _replay_work(scratch: Git, head: str, old: _Trees) -> _Trees:
    """Apply the uncommitted work to the updated scratch checkout, and return the resulting trees."""
    committer, parent, trees = scratch.scratch(None, **_SCRATCH_IDENTITY), head, []
    for tree in old:
        parent = committer.line("commit-tree", "--no-gpg-sign", "-p", parent, "-m", "Uncommitted work", tree)
        with _conflicts(scratch, "uncommitted work"):
            committer("cherry-pick", "--no-commit", parent)
        trees.append(scratch.line("write-tree"))
    return _Trees(*trees)


def _move(git: Git, disk: Git, head: str, after: str, old: _Trees, new: _Trees) -> None:
    """Update the user's index, files and HEAD, and undo that if any step fails."""
    changing = _differences(git, old.disk, new.disk)
    if blocked := [path for path, letter in changing.items() if letter == "A" and _is_blocked(disk, path, changing)]:
        raise _Conflict(blocked, "uncommitted work")
    with contextlib.ExitStack() as undo, _conflicts(git, "uncommitted work"):
        disk("read-tree", "--dry-run", "-m", "-u", old.disk, new.disk)
        git("read-tree", "-m", "-i", old.staged, new.staged)
        undo.callback(git, "read-tree", "-m", "-i", new.staged, old.staged)
        undo.callback(_restore, disk, old.disk, changing)
        disk("read-tree", "-m", "-u", old.disk, new.disk)
        git("update-ref", "-m", "gpuhop repo sync", "HEAD", after, head)
        undo.pop_all()
    git.maybe("update-ref", "ORIG_HEAD", head)
    git.maybe("update-index", "-q", "--refresh")


def _is_file(git: Git, path: str) -> bool:
    return os.path.islink(f"{git.root}/{path}") or os.path.isfile(f"{git.root}/{path}")


def _files_above(git: Git, path: str) -> list[str]:
    """Return the files and links that are where `path` needs a folder."""
    return [str(folder) for folder in PurePosixPath(path).parents[:-1] if _is_file(git, str(folder))]


def _is_blocked(disk: Git, path: str, changing: dict[str, str]) -> bool:
    """Tell whether something untracked is in the way of a new file. git checks too, but overwrites ignored files."""
    if any(changing.get(above) != "D" for above in _files_above(disk, path)):
        return True
    return os.path.lexists(f"{disk.root}/{path}") and bool(disk("ls-files", "--others", "--", *literal([path])))


def _restore(disk: Git, tree: str, changing: dict[str, str]) -> None:
    """Restore the files of `tree` after a checkout that stopped half way.

    That happens on a full disk, or when Git LFS cannot get a file.
    """
    for path in (path for path, letter in changing.items() if letter == "A" and not _files_above(disk, path)):
        with contextlib.suppress(OSError):
            os.unlink(f"{disk.root}/{path}")
        with contextlib.suppress(OSError):
            os.removedirs(os.path.dirname(f"{disk.root}/{path}"))
    disk("read-tree", tree)
    former = terminated(path for path, letter in changing.items() if letter != "A")
    disk("checkout-index", "--force", "-z", "--stdin", stdin=former)
