"""A `Scanner` reads a log's lines, and keeps the signs of failure that the job did not recover from."""

import re
from collections import OrderedDict, deque
from typing import Deque, Dict, List, Match, NamedTuple, Optional, Set, Tuple

from . import line_kinds, lines, rules
from .rules import Rule
from .runs import Openings
from .tracebacks import Frames, Line, TracebackParser

# How sure it is that a sign ended its process.
UNLIKELY, LIKELY, CERTAIN = range(3)

_MAX_SIGNS = 300
_MAX_RANKS = 2000
_MAX_RUNS = 30

EXCEPTION = Rule("python-exception", "error")
_IN_COMPILER = Rule("compile-error", "wrapper")
_GENERIC_ERROR = Rule("unknown", "weak")


class Count(NamedTuple):
    """A `Count` measures the ordinary output of a log so far: progress lines, their size, and other lines."""

    progress: int = 0
    progress_bytes: int = 0
    others: int = 0


# For each certainty, the output that shows that the job went on: that much progress, or that many other lines.
# A crash's traceback can come before the 8 KB of output that were still in a buffer.
_TO_RECOVER = (Count(1, 0, 8), Count(3, 0, 80), Count(150, 10_000, 10**12))
_TO_RESTART = Count(3, 0, 10**12)  # After one process of several has crashed, and the opening lines have come again.
# Likewise, the output that must lie between a sign and a message of success for that message to clear the sign.
_BEFORE_SUCCESS = (Count(), Count(1, 0, 6), Count(3, 0, 10**12))


class Sign:
    """A `Sign` is a log line that suggests a failure, merged with its repeats."""

    def __init__(
        self,
        rule: Rule,
        line: Line,
        subject: str,
        certainty: int,
        chain: int,
        frames: Frames,
        seen_at: Count,
        ranks: Set[str],
        is_of_thread: bool,
    ) -> None:
        self.rule = rule
        self.line = line
        self.subject = subject  # The first group of the rule's match, or the exception.
        self.certainty = certainty
        self.chain = chain
        self.frames = frames
        self.seen_at = seen_at  # The log's count when the sign was last seen.
        self.ranks = ranks
        self.is_of_thread = is_of_thread
        self.is_cleared = False  # A later line reported success.
        self.is_superseded = False  # Another run seems to have begun since.


class Scanner:
    """A `Scanner` is fed the stretches of one log in order, and collects its signs of failure and its hints."""

    def __init__(self) -> None:
        self.hints: Dict[str, Sign] = {}
        self.last_lines: Deque[Line] = deque(maxlen=10)
        self._signs: "OrderedDict[Tuple[int, str], Sign]" = OrderedDict()
        self._parsers: Dict[Optional[str], TracebackParser] = {}
        self._count = Count()
        self._progress_at_end = -1
        self._openings = Openings()
        self._has_crashed = False
        self.earlier_runs: Deque[List[Sign]] = deque(maxlen=_MAX_RUNS)  # The signs with which each ended.

    def read(self, stretch: lines.Stretch) -> None:
        lowered = stretch.text.lower()
        patterns = [pattern for pattern in rules.patterns() if pattern.key in lowered]
        for number, whole in enumerate(stretch.text.split("\n"), stretch.first_line):
            for part in lines.parts(whole):
                text = part.rstrip()
                if text:
                    self._read_line(Line(number, text), patterns, stretch.sample_weight)

    def unrecovered(self) -> List[Sign]:
        """Return the signs that the job did not recover from, in order of first appearance."""
        return [sign for sign in self._signs.values() if not self._is_recovered(sign)]

    def recovered(self) -> List[Sign]:
        """Return the signs after which the job went on, except those that a successful end has cleared."""
        return [sign for sign in self._signs.values() if self._is_recovered(sign) and not sign.is_cleared]

    def _is_recovered(self, sign: Sign) -> bool:
        if sign.is_cleared or (sign.is_superseded and not _is_of_child_process(sign)):
            return True
        return self._has_printed_since(sign, _TO_RESTART if sign.is_superseded else _TO_RECOVER[sign.certainty])

    def _has_printed_since(self, sign: Sign, enough: Count) -> bool:
        """Tell whether the log has printed `enough` ordinary output since the sign was last seen."""
        since = Count(*(now - then for now, then in zip(self._count, sign.seen_at)))
        has_progressed = since.progress >= enough.progress and since.progress_bytes >= enough.progress_bytes
        return has_progressed or since.others >= enough.others

    def _read_line(self, line: Line, patterns: List[rules.Pattern], sample_weight: int) -> None:
        if self.last_lines and self.last_lines[-1].number == line.number:
            self.last_lines.pop()
        self.last_lines.append(line)
        prefix = line_kinds.PREFIX.match(line.text)
        body = line.text[prefix.end() :] if prefix else line.text
        found = line_kinds.RANK.search(prefix.group() + " ") if prefix else None
        rank = found.group(found.lastindex or 0) if found else None
        parser = self._parsers.get(rank)
        if parser is None:
            if len(self._parsers) >= _MAX_RANKS:
                self._parsers.clear()
            parser = self._parsers[rank] = TracebackParser()
        if not parser.consume(line, body) and not self._is_sign(line, body, rank, parser, patterns):
            self._count_line(line, body, parser, sample_weight)

    def _count_line(self, line: Line, body: str, parser: TracebackParser, sample_weight: int) -> None:
        """Count a line that is no sign of failure, and clear or weaken the signs that it shows to be harmless."""
        parser.message_lines = max(parser.message_lines - 1, 0)
        progress, size, others = self._count
        if not self._has_crashed and not self.earlier_runs:
            self._openings.add(body)
        elif self._has_crashed and self._openings.begins_run(body):
            self._begin_run()
        if body.startswith("wandb:"):  # wandb lists the metrics on exit, even after a crash.
            return
        end = line_kinds.COMPLETION.search(body)
        if end:
            self._progress_at_end = progress
            for sign in self._signs.values():
                # A shell script prints that the job has finished whether or not it failed.
                may_clear = sign.certainty != CERTAIN or not end["script"]
                if may_clear and self._has_printed_since(sign, _BEFORE_SUCCESS[sign.certainty]):
                    sign.is_cleared = True
        elif line_kinds.PROGRESS.search(body):
            self._count = Count(progress + sample_weight, size + sample_weight * len(body), others)
            parser.message_lines = 0
        elif not body[:1].isspace() and not parser.message_lines:
            self._count = Count(progress, size, others + sample_weight)
        if self._signs and not body[:1].isspace():
            last = next(reversed(self._signs.values()))
            if last.certainty == LIKELY and line.number - last.line.number <= 2 and line_kinds.RECOVERY.search(body):
                last.certainty = UNLIKELY

    def _begin_run(self) -> None:
        """Set aside the signs so far. Unless a launcher has reported the end, a slow rank may only now be starting."""
        signs = self.unrecovered()
        if signs:
            self.earlier_runs.append(signs)
        has_ended = any(sign.rule.weight == "ending" or sign.rule.warns for sign in signs)
        for sign in self._signs.values():
            sign.is_superseded, sign.is_cleared = True, sign.is_cleared or has_ended
        self.hints.clear()
        self._has_crashed = False

    def _is_sign(
        self, line: Line, body: str, rank: Optional[str], parser: TracebackParser, patterns: List[rules.Pattern]
    ) -> bool:
        """Record a line if it is a sign of failure or a hint, and tell whether it is other than ordinary output."""
        is_in_message = parser.message_lines > 0
        frames = parser.match_exception(line, body)
        if frames is None and line_kinds.METRIC.search(body) and not line_kinds.EXIT_CODE.search(body):
            return False
        matched = rules.match(body.strip(), patterns)
        rule = _rule_of(matched, frames, body)
        if rule is None:
            return False
        found = matched[1] if matched and matched[0] is rule else None
        is_raised = frames is not None or is_in_message
        if found is None:
            subject = body.strip()
        else:
            groups = found.groups("")
            subject = groups[0] if groups else ""
        sign = Sign(
            rule=rule,
            line=_excerpt(line, found.group() if found else ""),
            subject=subject,
            certainty=_certainty(rule, line, parser if is_raised else None),
            chain=parser.chain if is_raised else line.number,
            frames=frames or [],
            seen_at=self._count,
            ranks={rank} if rank else set(),
            is_of_thread=is_raised and parser.is_of_thread,
        )
        before = line.text[: len(line.text) - len(body) + (found.start() if found else 0) + 1]
        is_warning = not frames and not rule.warns and bool(line_kinds.WARNING.search(before))
        if rule.explains:
            self.hints[rule.cause] = sign
        if rule.weight == "hint" or is_warning or (is_raised and parser.is_ignored) or self._is_harmless(sign, body):
            return is_raised
        self._has_crashed = self._has_crashed or sign.certainty == CERTAIN or rule.cause == "cancelled"
        self._keep(sign)
        return True

    def _is_harmless(self, sign: Sign, body: str) -> bool:
        """Tell whether an error says that it was handled, or is a minor one, such as a logger's, after the end."""
        if sign.certainty == CERTAIN:
            return False
        is_after_the_end = self._progress_at_end == self._count.progress
        is_minor = (
            sign.is_of_thread or sign.rule.weight == "symptom" or (not sign.frames and sign.rule.weight != "error")
        )
        return (is_after_the_end and is_minor) or (not sign.frames and bool(line_kinds.RECOVERY.search(body)))

    def _keep(self, sign: Sign) -> None:
        """Store a sign. A repeat of it, from any rank, is merged into the first."""
        key = (id(sign.rule), re.sub(r"\d+", "", sign.subject)[:100])
        if key in self._signs and self._is_recovered(self._signs[key]):
            del self._signs[key]
        elif key not in self._signs and len(self._signs) >= _MAX_SIGNS:
            recovered = (old for old, each in self._signs.items() if self._is_recovered(each))
            del self._signs[next(recovered, next(reversed(self._signs)))]
        first = self._signs.setdefault(key, sign)
        first.seen_at, first.certainty = sign.seen_at, max(first.certainty, sign.certainty)
        if sign.frames and not first.frames:
            first.line, first.frames, first.chain = sign.line, sign.frames, sign.chain
        if len(first.ranks) < _MAX_RANKS:
            first.ranks |= sign.ranks


def _is_of_child_process(sign: Sign) -> bool:
    return bool(sign.ranks or (sign.frames and "multiprocessing" in sign.frames[0][0]))


def _rule_of(matched: Optional[Tuple[Rule, Match[str]]], frames: Optional[Frames], body: str) -> Optional[Rule]:
    """Return the rule that applies to a line, or None if the line is harmless.

    `frames` is None unless the line names an exception.
    """
    rule = matched[0] if matched else None
    if frames and (rule is None or rule.weight in ("harmless", "hint")):
        return _IN_COMPILER if line_kinds.COMPILER.search(frames[-1][0]) else EXCEPTION
    if frames is None:
        if rule is None and line_kinds.GENERIC_ERROR.search(body):
            rule = _GENERIC_ERROR
        if rule is None or (rule.cause != "crlf" and line_kinds.SOURCE.match(body)):
            return None
    if rule is None:
        return EXCEPTION
    return None if rule.weight == "harmless" else rule


def _certainty(rule: Rule, line: Line, parser: Optional[TracebackParser]) -> int:
    """Return how sure it is that this line ended its process. `parser` is given only for a line of an exception."""
    if parser and parser.is_uncaught:
        return CERTAIN
    if rule.cause == "crlf" or (parser and rule.weight == "ending"):  # A script goes on after either.
        return LIKELY
    if rule.weight in ("decisive", "ending") or (rule.warns and not line_kinds.WARNING.search(line.text)):
        return CERTAIN
    return UNLIKELY if rule.weight == "weak" and not parser else LIKELY


def _excerpt(line: Line, matched: str) -> Line:
    """Shorten a long line to the 400 characters around the matched text."""
    start = max(line.text.find(matched) - 150, 0) if len(line.text) > 400 else 0
    return line._replace(text=line.text[start : start + 400])
