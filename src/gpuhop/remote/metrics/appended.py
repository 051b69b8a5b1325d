"""These classes read files that are still being appended to, each byte once."""

import os
from typing import List

_LONGEST_LINE = 1 << 18
_BYTES_COMPARED = 256


class AppendedFile:
    """This reads a file from where it last stopped. It holds nothing open, so a thousand cost no descriptors."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.offset = 0
        self.is_at_end = False
        self._last_bytes = b""

    def was_rewritten(self) -> bool:
        """Tell whether the file no longer has what was read last, as when a new attempt has begun it afresh."""
        with open(self.path, "rb") as file:
            file.seek(self.offset - len(self._last_bytes))
            return file.read(len(self._last_bytes)) != self._last_bytes

    def read(self, most: int) -> bytes:
        """Return up to that many new bytes. A file that does not exist yet has none."""
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            self.is_at_end = True
            return b""
        try:
            data = os.pread(fd, most, self.offset)
        finally:
            os.close(fd)
        self.offset += len(data)
        self._last_bytes = (self._last_bytes + data[-_BYTES_COMPARED:])[-_BYTES_COMPARED:]
        self.is_at_end = len(data) < most
        return data


class AppendedLines(AppendedFile):
    """This reads whole lines. A carriage return ends one too, and one that is too long to be of use is skipped."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._rest = b""
        self._is_cut = False

    def jump_to(self, offset: int) -> None:
        """Go on from the first line that begins after this offset."""
        self.offset, self._rest, self._is_cut, self.is_at_end = offset, b"", offset > 0, False
        self._last_bytes = b""

    def lines(self, most: int, has_ended: bool) -> List[str]:
        """Return the lines among the next bytes. Once the writer `has_ended`, the last needs no line end."""
        data = self.read(most)
        if has_ended and self.is_at_end:
            data += b"\n"
        if not data:
            return []
        whole, ending, self._rest = (self._rest + data.replace(b"\r", b"\n").replace(b"\b", b"\n")).rpartition(b"\n")
        lines = whole.decode("utf-8", "replace").split("\n")
        if self._is_cut and ending:
            lines, self._is_cut = lines[1:], False
        if len(self._rest) > _LONGEST_LINE:
            self._rest, self._is_cut = b"", True
        return list(filter(None, lines))
