"""This module parses the Python tracebacks of one rank, whose lines may be interleaved with those of other ranks."""

from typing import List, Match, NamedTuple, Optional, Tuple

from . import line_kinds

_MESSAGE_LINES = 12
_MAX_FRAMES = 200
_MAX_UNRELATED_LINES = 6


class Line(NamedTuple):
    """A `Line` is one line of a log, with its line number."""

    number: int
    text: str


Frames = List[Tuple[str, List[Line]]]  # Each file, with its lines of the traceback.


class TracebackParser:
    """A `TracebackParser` is fed one rank's lines in order, and tracks their open traceback or exception.

    In its methods, `body` is the text of the line without prefixes such as the rank or the time.
    """

    def __init__(self) -> None:
        self.chain = 0  # The line number at which a crash began. Chained exceptions share it.
        self.is_uncaught = False
        self.is_ignored = False
        self.is_of_thread = False
        self.message_lines = 0  # How many more lines may belong to the last exception's message.
        self._frames: Optional[Frames] = None  # None unless a traceback is open.
        self._preface = (0, "")  # The number and the kind of a line that announces a traceback.
        self._follows_frame = False
        self._unrelated_lines = 0

    def consume(self, line: Line, body: str) -> bool:
        """Record a line, and tell whether it is a traceback's preface, heading, frame or quoted source."""
        follows_frame, self._follows_frame = self._follows_frame, False
        preface = line_kinds.PREFACE.search(body)
        if preface:
            self._preface = (line.number, preface.lastgroup or "")
            return True
        frame = line_kinds.FRAME.search(body) if "File " in body or body[:1] == "│" else None
        is_heading = "Traceback (most recent call" in body and not line_kinds.SOURCE.match(body.replace("╭", " "))
        if is_heading or (frame and self._frames is None):
            self._begin(line, body, continues=not is_heading and self.message_lines > 0)
            self._frames, self._unrelated_lines = [], 0
        if frame and self._frames is not None:
            self._add_frame(self._frames, line, frame)
            return not line_kinds.EXCEPTION.search(body, frame.end())
        if is_heading:
            return not line_kinds.EXCEPTION.search(body.partition("call last")[2])
        is_indented = body[:1].isspace()
        if not self._frames or not (is_indented or follows_frame) or line_kinds.EXCEPTION.match(body.strip()):
            return False
        if follows_frame:
            self._frames[-1][1].append(line)
        return is_indented or bool(line_kinds.SOURCE.match(body))

    def match_exception(self, line: Line, body: str) -> Optional[Frames]:
        """Close the open traceback and return its frames if this line names an exception, or else return None.

        The list is empty for an exception that came without a traceback.
        """
        frames, is_named = self._frames, bool(line_kinds.EXCEPTION.match(body.strip()))
        if frames and not is_named and not line_kinds.PROGRESS.search(body):
            is_named = bool(line_kinds.ANY_EXCEPTION.match(body) or line_kinds.EXCEPTION.search(body, 0, 300))
        if not is_named or (not frames and line_kinds.METRIC.search(body)):
            self._unrelated_lines += 1
            if self._unrelated_lines >= _MAX_UNRELATED_LINES:
                self._frames = None
            return None
        if frames is None and not self.message_lines:
            self._begin(line, body, continues=False)
        self._frames, self.message_lines = None, _MESSAGE_LINES
        return frames or []

    def _begin(self, line: Line, body: str, continues: bool) -> None:
        """Start a new exception chain at this line, unless it continues the previous one."""
        number, preface = self._preface
        self._preface = (0, "")
        if continues or preface == "chained":
            return
        if line.number - number >= 100:
            preface = ""
        self.chain = line.number
        self.is_uncaught = preface == "fatal"
        self.is_of_thread = preface == "thread"
        self.is_ignored = preface == "ignored" or bool(line_kinds.WARNING.search(line.text[: -len(body)]))

    def _add_frame(self, frames: Frames, line: Line, frame: Match[str]) -> None:
        path = frame[1] or frame[3] or frame[5]  # Each of the three formats has its own pair of groups.
        function = frame[2] or frame[4] or frame[6]
        # A library's module-level `try`, as around an optional import, begins at <module> too.
        is_outermost = function in line_kinds.OUTERMOST and not (function == "<module>" and "-packages" in path)
        if not frames:
            self.is_uncaught = self.is_uncaught or is_outermost
            self.is_ignored = self.is_ignored or function == "_run_finalizers"
        frames.append((path, [line]))
        del frames[:-_MAX_FRAMES]
        self._follows_frame, self._unrelated_lines = True, 0
