"""These functions find what would fail a push, leak a token, or break a script on Linux.

They change nothing, and contact no remote.
"""

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Iterator

from ...model.parsers import show_size
from ...remote.checks.findings import ERROR, WARNING, Finding
from . import history, urls
from .git import Git, terminated

_SHARED_CONFIGS = (".gitmodules", ".lfsconfig")
_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm")
_SNIFF_BYTES = 1 << 16


def check(git: Git, max_size: int) -> list[Finding]:
    """Return the findings on large files, tokens and Windows line endings."""
    head, tips = git.head(), history.published_tips(git)
    changes = history.changes(git, history.unpushed(git, head, tips)) if head else []
    sizes = history.sizes(git, history.objects_to_push(git, head, tips)) if head else {}
    large = {each.path: each for each in _large_in_commits(git, changes, sizes, max_size)}
    for each in _large_in_tree(git, max_size):
        if each.path not in large or (each.severity, large[each.path].severity) == (ERROR, WARNING):
            large[each.path] = each
    found = [*large.values(), *_tokens(git, changes), *_crlf(git)]
    return [each._replace(path=_as_typed(git, each.path)) for each in dict.fromkeys(found)]


def _as_typed(git: Git, path: str) -> str:
    """Convert a path that is relative to the repository's root to one that is relative to the current folder."""
    return path if os.path.isabs(path) else os.path.relpath(os.path.join(git.root, path))


def _large(path: str, size: int, max_size: int, where: str, advice: str) -> Finding:
    """Return the finding for a large file: an error above `max_size`, and otherwise a warning."""
    severity, relation = (ERROR, "over") if size > max_size else (WARNING, "near")
    message = f"{show_size(size)} {where}, {relation} the limit of {show_size(max_size)} for a push. {advice}"
    return Finding(path, severity, "large-file", message)


def _large_in_commits(git: Git, changes: list[history.Change], sizes: dict[str, int], limit: int) -> Iterator[Finding]:
    """Yield a finding for each file over half the limit in the unpushed commits, the smallest first."""
    added = [(sizes.get(after.blob, 0), after.path, commit) for commit, _, after in changes if after]
    for size, path, commit in sorted(each for each in added if each[0] > limit / 2):
        typed = _as_typed(git, path)
        if typed.startswith("-"):
            typed = f"./{typed}"
        advice = f"Run: gpuhop repo drop {shlex.quote(typed)}"
        yield _large(path, size, limit, f"in the unpushed commit {commit[:10]}", advice)


def _large_in_tree(git: Git, limit: int) -> Iterator[Finding]:
    """Yield a finding for each uncommitted file over half the limit, whether it is on disk or staged."""
    status = git.status(untracked=True)
    on_disk = {path: _size(f"{git.root}/{path}") for path in status}
    on_disk = {path: size for path, size in on_disk.items() if size > limit / 2}
    has_lfs = git.maybe("config", "--get-regexp", r"^filter\.lfs\.(clean|process)$")
    for path, attributes in _attributes(git, list(on_disk), "filter").items():
        if attributes != ["lfs"]:
            yield _large(path, on_disk[path], limit, "on disk", "Add it to .gitignore, or track it with Git LFS")
        elif not has_lfs:
            yield _large(path, on_disk[path], limit, "on disk", "It is meant for Git LFS. Run: git lfs install")
    entries = (entry.partition("\t") for entry in git.fields("ls-files", "--stage", "-z"))
    staged = {path: info.split()[1] for info, _, path in entries if status.get(path, " ")[0] in "AMT"}
    sizes = history.sizes(git, staged.values())
    for path, blob in staged.items():
        if sizes.get(blob, 0) > max(limit / 2, on_disk.get(path, 0) - 1):
            advice = f"Run: git reset -- {shlex.quote(_as_typed(git, path))}"
            yield _large(path, sizes[blob], limit, "staged", advice)


def _size(path: str) -> int:
    """Return the size of a regular file, or 0 for anything else."""
    with contextlib.suppress(OSError):
        info = os.lstat(path)
        return info.st_size if stat.S_ISREG(info.st_mode) else 0
    return 0


def _attributes(git: Git, paths: list[str], *names: str) -> dict[str, list[str]]:
    """Return, for each path, the values of those of the named git attributes that a rule specifies."""
    fields = git.fields("check-attr", "-z", "--stdin", *names, stdin=terminated(paths))
    found: dict[str, list[str]] = {path: [] for path in paths}
    for path, value in zip(fields[::3], fields[2::3], strict=True):
        if value != "unspecified":
            found[path].append(value)
    return found


def _tokens(git: Git, changes: list[history.Change]) -> Iterator[Finding]:
    """Yield a finding for each token in a URL of git's config files, including those in unpushed commits."""
    submodules = git.maybe("submodule", "--quiet", "foreach", "--recursive", "git rev-parse --absolute-git-dir") or ""
    others = [*_SHARED_CONFIGS, *(os.path.relpath(f"{each}/config", git.root) for each in submodules.splitlines())]
    entries = git.config() + [entry for path in others for entry in git.config("--file", path)]
    for origin, key, value in entries:
        if urls.secrets(f"{key} {value}") and not key.endswith("proxy"):
            yield _token(
                origin, key, value, _removal_advice(_as_typed(git, origin), key, value, origin == ".git/config")
            )
    for commit, _, after in changes:
        if after and after.path in _SHARED_CONFIGS:
            for _, key, value in git.config("--blob", after.blob):
                if urls.secrets(value):
                    yield _token(after.path, key, value, f"Do not push {commit[:10]}, which holds it: amend it")


def _token(path: str, key: str, value: str, advice: str) -> Finding:
    message = (
        f"{urls.masked(key)} = {urls.masked(value)} holds a token in plain text. {advice}. "
        "Then log in with an SSH key or a credential helper, and replace the token if it was ever shared"
    )
    return Finding(path, ERROR, "token", message)


def _removal_advice(file: str, key: str, value: str, is_own_config: bool) -> str:
    """Return the advice on how to remove a token from a config file."""
    if urls.secrets(key):
        return f"Take that section out with `{shlex.join(['git', 'config', '--file', file, '--edit'])}`"
    clean = urls.clean(value)
    command = ["git", "config", "--file", file, key, clean]
    if is_own_config and (remote := re.fullmatch(r"remote\.(.+)\.(push)?url", key)):
        options = ["--push"] if remote[2] else []
        command = ["git", "remote", "set-url", *options, remote[1], clean]
    return f"Run `{shlex.join(command)}`"


def _crlf(git: Git) -> Iterator[Finding]:
    """Yield a finding for each text file that has Windows line endings and no rule in .gitattributes."""
    # `ls-files --eol` is not used, because it would read a checkpoint whole.
    paths = git.fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for path, rules in _attributes(git, paths, "text", "eol", "crlf").items():
        start = b""
        if not rules and _size(f"{git.root}/{path}"):
            with contextlib.suppress(OSError), open(f"{git.root}/{path}", "rb") as file:
                start = file.read(_SNIFF_BYTES)
        if b"\r\n" in start and b"\0" not in start:
            is_script = path.endswith(_SCRIPTS) or start.startswith(b"#!")
            effect = ", which break a script," if is_script else ""
            message = (
                f"it has Windows line endings{effect} and no rule in .gitattributes. "
                f"Add `* text=auto eol=lf` there, and run: perl -pi -e 's/\\r$//' {shlex.quote(_as_typed(git, path))}"
            )
            yield Finding(path, ERROR if is_script else WARNING, "crlf", message)
