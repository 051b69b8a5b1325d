"""Read a log's lines, and keep the signs of failure that it did not recover from."""

import dataclasses
import re
from collections import deque
from typing import NamedTuple

from . import lines, rules, shapes
from .rules import Rule

# How many lines of progress show that the job went on. Buffered output may come after a crash's traceback.
_PROGRESS_TO_RECOVER = {"certain": 150, "likely": 3, "doubtful": 1}
_OTHER_LINES_TO_RECOVER = {"certain": 10**12, "likely": 80, "doubtful": 8}
_MESSAGE_LINES = 12
_MOST_SIGNS = 300
_MOST_STREAMS = 2000

EXCEPTION = Rule("python-exception", "error")
_IN_COMPILER = Rule("compile-error", "wrapper")
_TROUBLED = Rule("unknown", "weak")


class Line(NamedTuple):
    number: int
    text: str


@dataclasses.dataclass
class Sign:
    rule: Rule
    line: Line
    subject: str  # The first group of the rule's match, or the exception.
    certainty: str  # That it ended the process: certain, likely or doubtful.
    rank: str | None
    chain: int  # The same for the exceptions of one crash.
    frames: list[tuple[str, list[Line]]]  # Each file, with its lines of the traceback.
    progress: int  # The counts of lines when it was last seen.
    others: int
    ranks: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class _Stream:
    """What one rank is in the middle of printing."""

    frames: list[tuple[str, list[Line]]] | None = None  # Of an open traceback.
    chain: int = 0
    certainty: str = "likely"
    is_ignored: bool = False
    is_chained: bool = False
    follows_frame: bool = False
    message_lines: int = 0  # How many more may belong to the last exception.


class Scanner:
    def __init__(self) -> None:
        self.hints: dict[str, Sign] = {}
        self.last_lines: deque[Line] = deque(maxlen=10)
        self._signs: dict[tuple[int, str], Sign] = {}
        self._streams: dict[str | None, _Stream] = {}
        self._progress = self._others = self._completed_at = 0
        self._ignores_until = 0
        self._progress_at_completion = -1

    def read(self, stretch: lines.Stretch) -> None:
        lowered = stretch.text.lower()
        patterns = [pattern for pattern in rules.patterns() if pattern.key in lowered]
        for number, whole in enumerate(stretch.text.split("\n"), stretch.first_line):
            for part in lines.parts(whole):
                if text := part.rstrip():
                    self._read_line(Line(number, text), patterns, stretch.stands_for)

    def standing(self) -> list[Sign]:
        """In order of first appearance."""
        return [sign for sign in self._signs.values() if not self._is_outlived(sign)]

    def outlived(self) -> list[Sign]:
        return [
            sign for sign in self._signs.values() if self._is_outlived(sign) and sign.line.number > self._completed_at
        ]

    def _is_outlived(self, sign: Sign) -> bool:
        return (
            sign.line.number < self._completed_at
            or self._progress - sign.progress >= _PROGRESS_TO_RECOVER[sign.certainty]
            or self._others - sign.others >= _OTHER_LINES_TO_RECOVER[sign.certainty]
        )

    def _read_line(self, line: Line, patterns: list[rules.Pattern], stands_for: int) -> None:
        if self.last_lines and self.last_lines[-1].number == line.number:
            self.last_lines.pop()
        self.last_lines.append(line)
        prefix = shapes.PREFIX.match(line.text)
        body = line.text[prefix.end() :] if prefix else line.text
        found = shapes.RANK.search(prefix.group() + " ") if prefix else None
        rank = found and found.group(found.lastindex or 0)
        stream = self._streams.get(rank) or self._open_stream(rank)
        if self._is_of_traceback(line, body, stream):
            return
        exception = shapes.EXCEPTION.match(body.lstrip() if stream.frames or not prefix else body.strip())
        if stream.frames and not exception:
            exception = shapes.ANY_EXCEPTION.match(body) or shapes.EXCEPTION.search(body, 0, 300)
        matched = rules.match(body.strip(), patterns)
        is_traced = bool(exception and stream.frames is not None)
        if (matched or exception or shapes.TROUBLE.search(body)) and self._note(
            line, body, rank, stream, exception, matched
        ):
            return
        if is_traced:
            return
        stream.message_lines = max(stream.message_lines - 1, 0)
        if shapes.COMPLETION.search(body) and not self._is_crashing():
            self._completed_at, self._progress_at_completion = line.number, self._progress
        elif shapes.PROGRESS.search(body):
            self._progress += stands_for
            stream.message_lines = 0
        elif body[:1] not in " \t" and not stream.message_lines:
            self._others += stands_for
        if self._signs and not body[:1].isspace() and shapes.RECOVERY.search(body):
            last = next(reversed(self._signs.values()))
            if line.number - last.line.number <= 2 and last.certainty != "certain":
                last.certainty = "doubtful"

    def _is_crashing(self) -> bool:
        """A wrapper script says "job finished" whatever has happened."""
        return any(sign.certainty == "certain" and self._progress - sign.progress < 3 for sign in self._signs.values())

    def _open_stream(self, rank: str | None) -> _Stream:
        if len(self._streams) >= _MOST_STREAMS:
            self._streams.clear()
        return self._streams.setdefault(rank, _Stream())

    def _is_of_traceback(self, line: Line, body: str, stream: _Stream) -> bool:
        """Takes its heading, its frames and the source that they quote."""
        follows_frame, stream.follows_frame = stream.follows_frame, False
        if shapes.IGNORED_TRACEBACK.search(body):
            self._ignores_until = line.number + 3
            return True
        if shapes.CHAINED.search(body):
            stream.is_chained = True
            return True
        frame = shapes.FRAME.search(body) if "File " in body or body[:1] == "│" else None
        is_heading = "Traceback (most recent call" in body and not shapes.SOURCE.match(body.replace("╭", " "))
        if is_heading or (frame and stream.frames is None):
            if not (stream.is_chained or (stream.message_lines and not is_heading)):
                stream.chain, stream.certainty = line.number, "likely"
                stream.is_ignored = line.number <= self._ignores_until or bool(
                    shapes.WARNING.search(line.text[: -len(body)])
                )
            stream.frames, stream.is_chained = [], False
        if frame and stream.frames is not None:
            path, function = (frame.group(n) or frame.group(n + 2) or frame.group(n + 4) for n in (1, 2))
            # A module-level `try` in a library, as around an optional import, begins there too.
            if (
                not stream.frames
                and function in shapes.OUTERMOST
                and not (function == "<module>" and "-packages" in path)
            ):
                stream.certainty = "certain"
            stream.frames = [*stream.frames[-200:], (path, [line])]
            stream.follows_frame = True
            return not shapes.EXCEPTION.search(body, frame.end())
        if is_heading:
            return not shapes.EXCEPTION.search(body.partition("call last")[2])
        is_quoted = (
            bool(stream.frames) and (body[:1].isspace() or follows_frame) and not shapes.EXCEPTION.match(body.strip())
        )
        if is_quoted and follows_frame and stream.frames:
            stream.frames[-1][1].append(line)
        return is_quoted and (body[:1].isspace() or bool(shapes.SOURCE.match(body)))

    def _note(
        self,
        line: Line,
        body: str,
        rank: str | None,
        stream: _Stream,
        exception: re.Match[str] | None,
        matched: tuple[Rule, re.Match[str]] | None,
    ) -> bool:
        """Whether the line is a sign."""
        rule = matched[0] if matched else EXCEPTION if exception else _TROUBLED
        frames = stream.frames if exception else None
        if frames is not None:
            stream.frames = None
            rule = EXCEPTION if rule.weight in ("harmless", "hint") else rule
            if rule is EXCEPTION and frames and shapes.COMPILER.search(frames[-1][0]):
                rule = _IN_COMPILER
        elif rule.weight == "harmless" or (not exception and rule.cause != "crlf" and shapes.SOURCE.match(body)):
            return False
        is_continued = frames is None and stream.message_lines > 0
        if exception and not is_continued and frames is None:
            stream.chain, stream.certainty, stream.is_ignored = (
                line.number,
                "likely",
                line.number <= self._ignores_until,
            )
        stream.message_lines = _MESSAGE_LINES if exception else stream.message_lines
        is_of_exception = bool(exception) or is_continued
        subject = (
            (matched[1].group(1) if matched[1].re.groups else "") if matched and rule is matched[0] else body.strip()
        )
        before = line.text[: len(line.text) - len(body) + (matched[1].start() if matched else 0) + 1]
        is_warning = frames is None and bool(shapes.WARNING.search(before)) and not (exception and "INFO" in before)
        if rule.weight in ("decisive", "ending") or (rule.warns and not shapes.WARNING.search(line.text)):
            certainty = "certain"
        elif is_of_exception:
            certainty = stream.certainty
        else:
            certainty = "doubtful" if rule.weight == "weak" else "likely"
        if rule.cause == "crlf" or (rule.weight == "ending" and is_of_exception and stream.certainty != "certain"):
            certainty = "likely"
        chain = stream.chain if is_of_exception else line.number
        sign = Sign(
            rule,
            _excerpt(line, matched and matched[1].group()),
            subject or "",
            certainty,
            rank,
            chain,
            frames or [],
            self._progress,
            self._others,
        )
        is_excused = (is_of_exception and stream.is_ignored) or (
            certainty != "certain" and frames is None and shapes.RECOVERY.search(body)
        )
        # Such as a logger that stumbles on its way out.
        is_afterthought = (
            self._progress_at_completion == self._progress
            and certainty != "certain"
            and (rule is EXCEPTION or rule.weight != "error")
        )
        if rule.weight == "hint" or (is_warning and not rule.warns) or is_excused or is_afterthought:
            if rule.explains:
                self.hints.setdefault(rule.cause, sign)
            return is_of_exception
        self._keep(sign)
        return True

    def _keep(self, sign: Sign) -> None:
        """The same thing from another rank, or again, is folded into the first."""
        key = (id(sign.rule), re.sub(r"\d+", "", sign.subject)[:100])
        first = self._signs.get(key)
        if first and self._is_outlived(first):
            del self._signs[key]
        elif len(self._signs) >= _MOST_SIGNS and not first:
            outlived = (old for old, each in self._signs.items() if self._is_outlived(each))
            del self._signs[next(outlived, next(reversed(self._signs)))]
        first = self._signs.setdefault(key, sign)
        first.progress, first.others = sign.progress, sign.others
        if sign.certainty == "certain" or (sign.frames and not first.frames):
            first.certainty = sign.certainty if first.certainty != "certain" else "certain"
            if sign.frames and not first.frames:
                first.line, first.frames, first.chain = sign.line, sign.frames, sign.chain
        if sign.rank and len(first.ranks) < _MOST_STREAMS:
            first.ranks.add(sign.rank)


def _excerpt(line: Line, matched: str | None) -> Line:
    start = max(line.text.find(matched or "") - 150, 0) if len(line.text) > 400 else 0
    return line._replace(text=line.text[start : start + 400])
