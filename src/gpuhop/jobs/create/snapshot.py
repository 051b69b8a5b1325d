"""These functions choose the files of a project that a job gets, and send those that the target lacks."""

import fnmatch
import hashlib
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...config import text_files
from ...config.paths import home
from ...model.parsers import show_size
from ...remote.checks import tokens
from ...remote.checks.findings import Finding
from ...remote.jobdir import blobs
from ...remote.system.commands import run_command
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json, read_chunks
from ...transport import Transport
from ...transport.transfer import Upload

IGNORE_FILE = ".gpuhopignore"
DEFAULT_LIMIT = 200 << 20

_NEVER_FOLDERS = {".git", "gpuhop-out", "__pycache__", ".ssh", ".aws", ".gnupg"}
_NEVER_FILES = (".git", "*.env", ".env.*", ".envrc", ".netrc", ".git-credentials", ".pypirc", "*.p12", "*.pfx")
_KEY_NAMES = ("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key")
_TEMPLATES = (".env.example", ".env.sample", ".env.template")
_NEVER = re.compile("|".join(map(fnmatch.translate, _NEVER_FILES + _KEY_NAMES)))
_PRIVATE_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")


class Snapshot(NamedTuple):
    """A `Snapshot` lists the project's files that a job gets, and any access tokens that were found in them."""

    root: str
    manifest: Json  # "files": path -> [hash, size, mode, modified]; "links": path -> destination; "folders".
    tokens: Sequence[Finding] = ()

    @property
    def size(self) -> int:
        return sum(entry[1] for entry in self.manifest["files"].values())


def take(root: str, links: dict[str, str], limit: int) -> Snapshot:
    """List and hash the project's files, and refuse more than `limit` bytes.

    `links` maps paths in the project to what they are to link to, instead of being copied.
    """
    sizes: dict[str, os.stat_result] = {}
    found_links = dict(links)
    linked = tuple(f"{path}/" for path in links)
    for path in _wanted_paths(root):
        if f"{path}/".startswith(linked):
            continue
        try:
            info = os.lstat(f"{root}/{path}")
        except (FileNotFoundError, NotADirectoryError):  # Tracked, but deleted.
            continue
        if stat.S_ISLNK(info.st_mode):
            found_links[path] = _link_destination(root, path)
        elif stat.S_ISREG(info.st_mode):
            sizes[path] = info
    _check_size(root, {path: info.st_size for path, info in sizes.items()}, limit)
    entries = {}
    found: list[Finding] = []
    for path, info in sizes.items():
        if digest := _hash_unless_key(root, path, found):
            entries[path] = [digest, info.st_size, info.st_mode & 0o777, int(info.st_mtime) - 1]
    # A link may stand where git still lists a folder's files. They must not be unpacked through the link.
    through = tuple(f"{path}/" for path in found_links)
    entries = {path: entry for path, entry in entries.items() if not path.startswith(through)}
    return Snapshot(root, {"files": entries, "links": found_links, "folders": [], "root": root}, found)


def digests_under(root: str, relative: str) -> list[str]:
    """Return the name and the hash of each file at or under a path of the live project, apart from build products."""
    top = os.path.normpath(f"{root}/{relative}")
    found = [os.path.normpath(f"{relative}/{path}") for path in _plain_files(top)] if os.path.isdir(top) else [relative]
    sources = (
        path for path in found if os.path.isfile(f"{root}/{path}") and not re.search(r"(/build|\.egg-info)/", path)
    )
    return sorted(f"{path} {_hash_unless_key(root, path, [])}" for path in sources)


def left_out(snapshot: Snapshot, workdir: str, arguments: Sequence[str]) -> list[str]:
    """Return the paths that the commands name which are in the project, but not in the snapshot."""
    present = [*snapshot.manifest["files"], *snapshot.manifest["links"]]
    links = tuple(f"{link}/" for link in snapshot.manifest["links"])
    missing = []
    for argument in dict.fromkeys(re.split(r"[\s=,;'\"<>|&()]+", " ".join(arguments))):
        path = os.path.normpath(os.path.join(workdir, argument))
        if path.startswith(("/", "..")) or path in (".", workdir) or not os.path.exists(f"{snapshot.root}/{path}"):
            continue
        if not f"{path}/".startswith(links) and not any(f"{each}/".startswith(f"{path}/") for each in present):
            missing.append(argument)
    return missing


def send(snapshot: Snapshot, transport: Transport, folder: str, missing: list[str]) -> None:
    """Upload the snapshot's files that have these hashes, which `snapshots.missing` has returned."""
    sources = {entry[0]: path for path, entry in snapshot.manifest["files"].items()}
    upload = Upload(transport, os.path.basename(folder))
    for digest in missing:
        check = hashlib.sha256()
        with upload.open(f"{blobs.folder(folder)}/{digest}") as file:
            for chunk in read_chunks(f"{snapshot.root}/{sources[digest]}"):
                check.update(chunk)
                file.write(chunk)
            if check.hexdigest()[: len(digest)] != digest:
                raise GpuhopError(
                    f"{sources[digest]} changed while it was being copied. Try again, or add it to {IGNORE_FILE}"
                )
    upload.flush()


def _wanted_paths(root: str) -> Iterator[str]:
    """Yield the project's paths, except those that are ignored or that usually hold secrets or environments."""
    listed = list(_git_files(root) if os.path.exists(f"{root}/.git") else _plain_files(root))
    ignored = _ignored(root, listed)
    private = {os.path.relpath(home(), root): True, "": False}

    def is_private(folder: str) -> bool:
        if folder not in private:
            parent, name = os.path.split(folder)
            private[folder] = is_private(parent) or _is_private_folder(f"{root}/{folder}", name)
        return private[folder]

    for path in listed:
        folder, _, name = path.rpartition("/")
        if path not in ignored and not is_private(folder) and (name in _TEMPLATES or not _NEVER.match(name)):
            yield path


def _is_private_folder(path: str, name: str) -> bool:
    """Tell whether a folder is never copied, because of its name or because it is a Python environment."""
    return name in _NEVER_FOLDERS or any(os.path.exists(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def _git_files(root: str) -> Iterator[str]:
    """Yield the tracked files and the untracked ones that are not ignored, also within nested repositories."""
    listing = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for path in dict.fromkeys(path.rstrip("/") for path in listing):
        if os.path.exists(f"{root}/{path}/.git") and not os.path.islink(f"{root}/{path}"):
            yield from (f"{path}/{inner}" for inner in _git_files(f"{root}/{path}"))
        else:
            yield path


def _plain_files(root: str) -> Iterator[str]:
    """Yield the files and links of a project that is not a git repository."""
    for folder, folders, names in os.walk(root):
        links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
        folders[:] = [name for name in folders if not _is_private_folder(f"{folder}/{name}", name)]
        yield from (os.path.relpath(f"{folder}/{name}", root) for name in names + links)


def _ignored(root: str, listed: list[str]) -> set[str]:
    """Return the listed paths that .gpuhopignore matches."""
    if not os.path.exists(f"{root}/{IGNORE_FILE}"):
        return set()
    import pathspec

    lines = text_files.read(f"{root}/{IGNORE_FILE}").splitlines()
    try:
        return set(pathspec.GitIgnoreSpec.from_lines(map(text_files.to_native, lines)).match_files(listed))
    except ValueError as error:
        raise GpuhopError(f"{root}/{IGNORE_FILE}: {error}") from None


def _git(root: str, *arguments: str) -> list[str]:
    """Run git, and return the NUL-separated paths that it prints."""
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        done = run_command(["git", "-C", root, *arguments], None, env=env)
    except FileNotFoundError:
        raise GpuhopError(f"{root} is a git repository, and git is needed to list its files. Install it") from None
    if done.code:
        raise GpuhopError(f"git cannot list the files of {root}:\n{done.err.strip()}")
    return [path for path in done.out.split("\0") if path]


def _link_destination(root: str, path: str) -> str:
    """Return where a link is to point in the copy.

    A link into the project stays inside the copy; one that leaves it keeps pointing where it did.
    """
    folder = os.path.dirname(f"{root}/{path}")
    destination = os.path.normpath(os.path.join(folder, os.readlink(f"{root}/{path}")))
    return os.path.relpath(destination, folder) if f"{destination}/".startswith(f"{root}/") else destination


def _hash_unless_key(root: str, path: str, found: list[Finding]) -> str | None:
    """Return a file's hash, or None for a private key. Add any token near the start of a text file to `found`."""
    digest = hashlib.sha256()
    for number, chunk in enumerate(read_chunks(f"{root}/{path}")):
        if number == 0 and _PRIVATE_KEY.match(chunk):
            return None
        if number == 0 and b"\0" not in chunk[:1024]:
            found += tokens.find(path, chunk)
        digest.update(chunk)
    return digest.hexdigest()[:32]


def _check_size(root: str, sizes: dict[str, int], limit: int) -> None:
    """Refuse a snapshot that is over the limit, and name its largest paths."""
    total = sum(sizes.values())
    if total <= limit:
        return
    largest: Counter[str] = Counter()
    for path, size in sizes.items():
        top, slash, _ = path.partition("/")
        largest[path if size > total / 5 else top + slash] += size
    listing = "".join(f"\n  {show_size(size):>9}  {path}" for path, size in largest.most_common(5))
    raise GpuhopError(
        f"a snapshot of {root} would be {show_size(total)}, and the limit is {show_size(limit)}. The largest paths:"
        f"{listing}\nName inputs with --data PATH, list the rest in {IGNORE_FILE} or .gitignore, "
        "or raise max_snapshot in the target's config"
    )
