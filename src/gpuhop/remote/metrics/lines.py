"""A `LineReader` finds the metrics in the successive lines of a log."""

import functools
import re
from typing import List, NamedTuple, Optional, Sequence, Tuple

from ..system.formatting import without_escapes
from . import dicts, fields, labels, names, progress_bars, shapes, tables
from .fields import Field
from .names import Pairs
from .shapes import MARKER

_SHAPES_REMEMBERED = 2048
_LONGEST_LINE = 20_000
_LONGEST_TRACEBACK = 10_000
_URL_OR_CODE = re.compile(r"://\S+|`\w+=[^`\s]*`")
_ERROR_MESSAGE = re.compile(
    r"[A-Za-z](?:Error|Exception|Warning): |NCCL (?:INFO|WARN)|(?:srun|slurmstepd[\w-]*|^gpuhop): |CUDA_LAUNCH_BLOCKING"
    r"|wandb: (?:WARNING|ERROR)|\.py: error: |\bSystemExit: "
)
_WARNING = re.compile(r"\b(?:WARN|WARNING|Warning|ERROR)\b")
_TRACEBACK = re.compile(rf'Traceback \(most recent call last\)|File ".*", line {MARKER}')
_PYTHON_WARNING = re.compile(rf"(?<![\w./\\-])[\w./\\{MARKER[1:-1]}-]*>?:{MARKER}: (?P<category>\w*Warning: )?")
_INDENTED = re.compile(r"(?:\[\w+\]: ?)?(?:  |\t)")
_DICT = re.compile(r"""\{\s*["']""")
_HEADING_LINE = re.compile(
    rf"\W*(?:final )?({names.SPLIT})(?: set)?(?: (?:results?|metrics|performance|summary|scores?)\W*|:\W*)", re.I
)
_COCO = re.compile(r"\((A[PR])\) @\[ IoU=0\.(\d+)(:0\.95)? *\| area= *(\w+) *\| maxDets= *(\d+) *\] = *(\S+)")


class _Layout(NamedTuple):
    """A layout is what all the lines of one shape have in common."""

    plain: Sequence[Tuple[str, int]] = ()  # Its fields as names and positions, if each is just a number.
    fields: Sequence[Field] = ()
    row: Optional[tables.Row] = None
    heading: Optional[str] = None  # The split that it announces for the lines below.
    is_progress_bar: bool = False
    code_lines: int = 0  # How many indented lines below it may quote code.


class LineReader:
    """A line reader skips tracebacks, warnings and prose. Each named group of `patterns` is a metric too."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._named_by_patterns = {name for pattern in self._patterns for name in pattern.groupindex}
        self._tables = tables.Tables()
        self._line_number = 0
        self._heading: Optional[str] = None
        self._code_lines = 0  # How many of the next indented lines quote code.
        self._is_progress_bar = False
        self._redraws = progress_bars.Redraws()
        self._last_line: Pairs = []

    def read(self, line: str) -> Pairs:
        """Return the metrics that a line reports."""
        if "\x1b" in line:
            line = without_escapes(line)
        self._line_number += 1
        self._is_progress_bar = False
        pairs = self._read(line[:_LONGEST_LINE])
        if self._patterns:
            pairs = [pair for pair in pairs if pair[0] not in self._named_by_patterns] + self._match(line)
        if not pairs:
            return pairs
        if self._is_progress_bar:
            return self._redraws.new_values(pairs)
        if len(pairs) == 1 and names.counter_kind(pairs[0][0]):
            self._redraws.end_bar()
        # A logger with two handlers prints each line twice, and so may each rank.
        is_repeat = pairs == self._last_line and any(names.counter_kind(name) for name, _ in pairs)
        self._last_line = pairs
        return [] if is_repeat else pairs

    def _read(self, line: str) -> Pairs:
        if self._code_lines and _INDENTED.match(line):
            self._code_lines -= 1
            return []
        self._code_lines = 0
        opening = _DICT.search(line) if "{" in line else None
        parsed = dicts.parse(line[opening.start() :]) if opening else None
        if opening and parsed:
            return self._of_dict(line[: opening.start()], *parsed)
        coco = _COCO.search(line) if "maxDets" in line else None
        return _of_coco(coco) if coco else self._of_text(line)

    def _of_dict(self, before: str, value: object, after: str) -> Pairs:
        if before and _is_message(before):
            return []
        pairs, heading = dicts.with_true_loss(list(dicts.flatten(value))), fields.heading_in(before[-30:])
        qualified = ((fields.under_heading(name, heading), number) for name, number in pairs) if heading else ()
        pairs += [(name, number) for name, number in qualified if name]
        return (self._of_text(before) if before else []) + pairs + (self._of_text(after) if after else [])

    def _of_text(self, text: str) -> Pairs:
        parts = shapes.split(text)
        layout = _layout(tuple(parts[::2]), self._heading)
        self._heading, self._code_lines = layout.heading, layout.code_lines
        self._is_progress_bar = layout.is_progress_bar
        found = self._tables.read(layout.row, self._line_number) if layout.row else None
        if found is None and layout.plain:
            return [(name, float(parts[at])) for name, at in layout.plain]
        values = ((name, value.read(parts)) for name, value in (layout.fields if found is None else found))
        return [(name, number) for name, number in values if number is not None]

    def _match(self, line: str) -> Pairs:
        matches = (match for pattern in self._patterns for match in pattern.finditer(line))
        values = ((name, dicts.number(text or "")) for match in matches for name, text in match.groupdict().items())
        return [(name, number) for name, number in values if number is not None]


@functools.lru_cache(maxsize=_SHAPES_REMEMBERED)
def _layout(texts: Tuple[str, ...], heading: Optional[str]) -> _Layout:
    """Study the shape of the lines that have these texts between their numbers."""
    shape = _URL_OR_CODE.sub("", shapes.of_texts(texts))
    if _TRACEBACK.search(shape[:1000]):
        return _Layout(code_lines=_LONGEST_TRACEBACK)
    warning = _python_warning(shape[:1000])
    if warning:  # It may have been printed onto the end of a line of metrics.
        return _Layout(fields=fields.find(progress_bars.without_bar(shape[: warning.start()])[0]), code_lines=1)
    if _is_message(shape):
        return _Layout()
    announced = _HEADING_LINE.fullmatch(re.split(r"\b(?:INFO|DEBUG)\b", shape)[-1])
    if announced and not re.search(MARKER, announced[0]):
        return _Layout(heading=announced[1])
    without_bar, is_bar = progress_bars.without_bar(shape)
    found = fields.find(without_bar)
    # A heading holds for as long as each line below it is one metric.
    heading = heading if len(found) == 1 and not names.counter_kind(found[0][0]) else None
    if heading:
        found = fields.find(without_bar, heading)
    plain: List[Tuple[str, int]] = [(name, value.at) for name, value in found if value.is_plain]
    return _Layout(plain if len(plain) == len(found) else (), found, tables.row_of(without_bar), heading, is_bar)


def _python_warning(shape: str) -> Optional["re.Match[str]"]:
    """Find where a warning of Python's begins. Lightning prints its own with no category, as a sentence."""
    if "Warning" not in shape and "-packages/" not in shape:
        return None
    for found in _PYTHON_WARNING.finditer(shape):
        if found["category"] or ("-packages/" in found[0] and labels.count_fillers(shape[found.end() :]) >= 2):
            return found
    return None


def _is_message(text: str) -> bool:
    """Tell whether a text is an error or a warning in words. Some scripts log their metrics at the level WARNING."""
    if _ERROR_MESSAGE.search(text):
        return True
    warning = _WARNING.search(text)
    return bool(warning and (labels.count_fillers(text) or re.search(r"[a-z]+ [a-z]+ [a-z]+", text[warning.end() :])))


def _of_coco(match: "re.Match[str]") -> Pairs:
    """Return a line of COCO's summary under its usual short name, such as AP50 or APs."""
    kind, threshold, is_range, area, detections, text = match.groups()
    name = kind + ("" if is_range else threshold) + ("" if area == "all" else area[0])
    if kind == "AR" and name == "AR":
        name += f"@{detections}"
    value = dicts.number(text)
    return [] if value is None else [(name, value)]
