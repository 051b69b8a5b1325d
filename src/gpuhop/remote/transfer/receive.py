"""This is the destination's end of a copy. `protocol.py` has the messages."""

import contextlib
import errno
import os
import stat
import time
from typing import IO, Dict, List, NamedTuple, Optional, Tuple

from ..system import login, wire
from ..system.errors import OUT_OF_SPACE, GpuhopError
from . import partial_file, protocol
from .partial_file import Part
from .protocol import DROPPED, END_OF_FOLDER, FILE, FOLDER, LINK, SAME, Entry, Piece, Want

_FILE_MODE, _FOLDER_MODE = 0o777, 0o1777  # No set-id bits, since the owner changes.


_MARK = "user.gpuhop.copy"


@wire.endpoint
def receive(
    reader: IO[bytes], writer: IO[bytes], path: str, expands: bool, source: protocol.Source, compares: bool
) -> None:
    """Describe the destination to the client, and then receive the files where the client says.

    With `compares`, files are compared by checksum even if their size and time agree.
    """
    path = login.expand(path) if expands else path
    wire.write(writer, protocol.Destination(path, os.path.isdir(path), _is_marked(path)))
    arrival = wire.read(reader)
    top = _prepare_destination(path, arrival.name, arrival.merges, source)
    # A folder that is there already, and was named as the destination, keeps its own mode.
    keeps_top = arrival.merges or (not arrival.name and os.path.isdir(top) and not _is_marked(top))
    if arrival.marks and not os.path.lexists(top):
        os.mkdir(top, 0o700)
        with contextlib.suppress(OSError, AttributeError):
            os.setxattr(top, _MARK, b"1")
        keeps_top = False
    receiver = _Receiver(top, keeps_top, compares)
    wire.write(writer, protocol.Ready())
    message = wire.read(reader)
    while not isinstance(message, protocol.End):
        if isinstance(message, protocol.Listing):
            wire.write(writer, protocol.Wanted(receiver.apply_listing(message.entries), receiver.take_missed()))
        else:
            receiver.store(message.pieces, memoryview(message.data))
        message = wire.read(reader)
    receiver.close_folders()
    wire.write(writer, protocol.Copied(receiver.copied, receiver.skipped, receiver.take_missed()))
    wire.read(reader)  # Some transports drop the last output of a program that has ended.


def _is_marked(path: str) -> Optional[bool]:
    """Tell whether a copy made this very folder. Return None where the file system cannot tell."""
    try:
        return bool(os.getxattr(path, _MARK))
    except (OSError, AttributeError) as error:
        return False if getattr(error, "errno", None) == errno.ENODATA else None


def _prepare_destination(path: str, name: str, merges: bool, source: protocol.Source) -> str:
    """Create the folder that will hold the copy, and return the copy's path. Refuse to copy a source into itself.

    Links are followed as far as the user typed the path, and no further.
    """
    if name or merges or os.path.isdir(path):
        folder = os.path.realpath(path)
    else:
        folder, name = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
    top, real = os.path.join(folder, name) if name else folder, source.real
    is_same = os.path.realpath(top) == real
    is_within = is_same or top.startswith(os.path.join(real, ""))
    if is_within and os.path.exists(real) and protocol.identity(real) == source.identity:
        raise GpuhopError(f"{source.path} cannot be copied {'onto' if is_same else 'into'} itself")
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError:
        raise GpuhopError(f"{folder} is not a folder") from None
    return top


class _Folder(NamedTuple):
    """This is a folder of the destination, with the partial files that earlier copies left in it."""

    is_new: bool
    parts: Dict[str, List[str]]


class _Receiver:
    """A receiver writes the entries and the contents that arrive under the path `top`."""

    def __init__(self, top: str, merges: bool, compares: bool) -> None:
        self.copied = self.skipped = 0
        self._top = top
        self._merges = merges  # The top is the user's own folder, and keeps its mode.
        self._compares = compares
        self._token = os.urandom(4).hex()
        self._missed: List[Tuple[str, str]] = []
        self._listing: List[Entry] = []
        self._wanted: Dict[int, Optional[Part]] = {}
        # The way down to the latest entry. Each is known to be a real folder, or is None and left out.
        self._folders: Dict[str, Optional[_Folder]] = {}
        self._ended: List[Entry] = []

    def apply_listing(self, listing: List[Entry]) -> List[Want]:
        """Create a listing's folders and links, and return the files whose contents are wanted."""
        self.close_folders()
        self._listing, wants = listing, []
        for index, entry in enumerate(listing):
            kind, name = entry[:2]
            parent = self._parent(name)
            try:
                if kind == END_OF_FOLDER:
                    if self._folders.pop(name):
                        self._ended.append(entry)
                elif kind == FOLDER:
                    self._folders[name] = None  # It stays left out if opening it fails.
                    if parent:
                        self._folders[name] = self._open_folder(entry)
                elif kind == LINK and parent:
                    self._link(entry, parent)
                elif kind == FILE and parent:
                    want = self._want(index, entry, parent)
                    if want:
                        wants.append(want)
            except OSError as error:
                self._miss(name, error)
        return wants

    def store(self, pieces: List[Piece], data: memoryview) -> None:
        """Write the pieces of one message, and finish each file whose last piece is among them."""
        at = 0
        for index, offset, length, ending in pieces:
            at += length
            if index not in self._wanted:  # It has failed.
                continue
            name = self._listing[index][1]
            part = self._wanted[index] = self._wanted[index] or Part(self._top + name, self._token)
            try:
                if ending and ending[0] in (SAME, DROPPED):
                    part.abandon()
                    if ending[0] == SAME and not os.path.islink(self._top + name):
                        partial_file.stamp(self._top + name, ending[1], ending[2] & _FILE_MODE)
                        self.skipped += 1
                else:
                    part.write(offset, data[at - length : at])
                    if not ending:
                        continue
                    part.finish(ending[0], ending[1], ending[2] & _FILE_MODE)
                    self.copied += 1
            except OSError as error:
                self._miss(name, error)
                part.abandon()
            del self._wanted[index]

    def close_folders(self) -> None:
        """Set the times and modes of the folders that are complete.

        These come last: filling a folder changes its time, and its mode may forbid filling it.
        """
        for _, name, _, modified, mode in self._ended:
            if name or not self._merges:
                passes_group_on = os.lstat(self._top + name).st_mode & stat.S_ISGID
                partial_file.stamp(self._top + name, modified, mode & _FOLDER_MODE | passes_group_on)
        self._ended = []

    def take_missed(self) -> List[Tuple[str, str]]:
        missed, self._missed = self._missed, []
        return missed

    def _parent(self, name: str) -> Optional[_Folder]:
        """Return the folder of an entry, or None if that was left out. Refuse a name outside the destination."""
        if not name:
            return _Folder(False, partial_file.left_in(os.path.dirname(self._top)))
        folder, slash, last = name.rpartition("/")
        if not slash or last in ("", ".", "..") or folder not in self._folders:
            raise GpuhopError(f"the source sent the name {name!r}, which would land outside {self._top}")
        return self._folders[folder]

    def _open_folder(self, entry: Entry) -> _Folder:
        path = self._top + entry[1]
        if not os.path.lexists(path):
            os.mkdir(path, entry[4] & _FOLDER_MODE | stat.S_IRWXU)
            return _Folder(True, {})
        mode = os.lstat(path).st_mode
        if not stat.S_ISDIR(mode):
            raise _in_the_way(mode)
        if mode & stat.S_IRWXU != stat.S_IRWXU and (entry[1] or not self._merges):
            with contextlib.suppress(PermissionError):
                os.chmod(path, mode | stat.S_IRWXU)
        return _Folder(False, partial_file.left_in(path))

    def _link(self, entry: Entry, parent: _Folder) -> None:
        _, name, leads_to, modified, _ = entry
        path = self._top + name
        existing = _replaceable(path)
        _remove_old_parts(parent, path, None)
        if existing and stat.S_ISLNK(existing.st_mode) and os.readlink(path) == leads_to:
            self.skipped += 1
            return
        tmp = partial_file.path_for(path, self._token)
        os.symlink(leads_to, tmp)
        with contextlib.suppress(OSError, NotImplementedError):
            os.utime(tmp, ns=(int(time.time() * 1e9), modified), follow_symlinks=False)
        os.rename(tmp, path)
        self.copied += 1

    def _want(self, index: int, entry: Entry, parent: _Folder) -> Optional[Want]:
        """Return the request for a file, or None if it is already there with the same size and time."""
        _, name, size, modified, mode = entry
        path, whole = self._top + name, None
        existing = None if parent.is_new else _replaceable(path)
        if existing and stat.S_ISREG(existing.st_mode) and existing.st_size == size:
            if existing.st_mtime_ns == modified and not self._compares:
                if (existing.st_mode ^ mode) & _FILE_MODE:
                    partial_file.stamp(path, modified, mode & _FILE_MODE)
                _remove_old_parts(parent, path, None)
                self.skipped += 1
                return None
            with contextlib.suppress(PermissionError), open(path, "rb", buffering=0) as file:
                whole = protocol.checksum(file.fileno(), size).hexdigest()
        part = self._wanted[index] = _remove_old_parts(parent, path, Part(path, self._token)) if parent.parts else None
        return (index, whole, part.size, part.digest.hexdigest()) if part else (index, whole, 0, None)

    def _miss(self, name: str, error: OSError) -> None:
        """Record that a name could not be written. A full disk ends the whole copy."""
        if error.errno in OUT_OF_SPACE:
            raise GpuhopError(
                f"{self._top}{name}: {error.strerror}. Free some space; the same command then goes on from here"
            )
        self._missed.append((name, f"it cannot be written: {error.strerror}"))


def _remove_old_parts(folder: _Folder, path: str, new_part: Optional[Part]) -> Optional[Part]:
    """Remove the parts that earlier copies left of a file. If the given part can take one over, return that part."""
    if not folder.parts:
        return None
    taken = None
    for left in folder.parts.pop(partial_file.key(os.path.basename(path)), []):
        if new_part and not taken and new_part.take_over(left):
            taken = new_part
        else:
            with contextlib.suppress(OSError):
                os.unlink(left)
    return taken


def _replaceable(path: str) -> Optional[os.stat_result]:
    """Return the status of the file or link at the path, if any. Raise OSError if something else is there."""
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(info.st_mode) and not stat.S_ISLNK(info.st_mode):
        raise _in_the_way(info.st_mode)
    return info


def _in_the_way(mode: int) -> OSError:
    kinds = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "link"}
    return OSError(errno.EEXIST, f"a {kinds.get(stat.S_IFMT(mode), 'special file')} of that name is in the way")
