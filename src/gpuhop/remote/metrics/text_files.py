"""These classes yield the records of the CSV and JSON files that loggers write, each from where it last stopped."""

import csv
import json
import os
import re
from typing import Any, Iterator, List, Optional

from ..system import files
from . import dicts, fields, names
from .appended import AppendedLines
from .names import Pairs

_BLOCK_BYTES = 1 << 18
_LARGEST_DOCUMENT = 16 << 20
_NAMED_FOR_METRICS = re.compile(
    r"metric|(?<![a-z])logs?(?![a-z])|history|progress|summary|stats|scalars", re.IGNORECASE
)


class _RecordLines:
    """This is a file with a record on each line. One that has no counter and no telling name holds other data."""

    def __init__(self, path: str) -> None:
        self._file = AppendedLines(path)
        self._holds_metrics: Optional[bool] = True if _NAMED_FOR_METRICS.search(os.path.basename(path)) else None
        self._held_back: Optional[Pairs] = None

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        while self._holds_metrics is not False:
            for pairs in filter(None, map(self._parse, self._file.lines(_BLOCK_BYTES, has_ended))):
                yield from self._judged(pairs)
            if self._file.is_at_end:
                break
        if has_ended and self._held_back and self._holds_metrics is None:  # A single row is a result.
            pairs, self._held_back = self._held_back, None
            yield pairs

    def _judged(self, pairs: Pairs) -> Iterator[Pairs]:
        """Yield a record if the file holds metrics. The first may be the settings, so the second decides."""
        if self._holds_metrics is None:
            if any(names.counter_kind(name.lstrip("_")) for name, _ in pairs):
                self._holds_metrics = True
            elif self._held_back is None:
                self._held_back = pairs
            else:
                self._holds_metrics = False
        if self._holds_metrics:
            yield pairs

    def _parse(self, line: str) -> Pairs:
        raise NotImplementedError


class JsonLinesFile(_RecordLines):
    """This is a file with a JSON object on each line."""

    def _parse(self, line: str) -> Pairs:
        parsed = dicts.parse(line.strip("\ufeff \t"))
        return _with_split(parsed[0], list(dicts.flatten(parsed[0]))) if parsed else []


class CsvFile(_RecordLines):
    """This is a table with a header. A logger may write it all again when a new column turns up."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._columns: List[str] = []
        self._delimiter = ","
        self._header = ""
        self._rows = 0
        self._rows_to_skip = 0

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        if self._header and self._holds_metrics is not False:
            first_lines = AppendedLines(self._file.path).lines(2 * len(self._header.encode()) + 1024, has_ended)
            if not first_lines:  # It is being written again.
                return
            if first_lines[0] != self._header:
                self._file.jump_to(0)
                self._header, self._rows_to_skip, self._rows = "", self._rows, 0
        yield from super().records(has_ended)

    def _parse(self, line: str) -> Pairs:
        if not self._header:
            self._header, self._delimiter = line, max(",\t;", key=line.count)
            self._columns = [name.strip("\ufeff ") for name in self._cells(line)]
            return []
        self._rows += 1
        cells = self._cells(line)
        if self._rows <= self._rows_to_skip or len(cells) != len(self._columns):
            return []
        row = dict(zip(self._columns, cells))
        return _with_split(row, list(dicts.flatten(row)))

    def _cells(self, line: str) -> List[str]:
        try:
            return next(csv.reader([line], delimiter=self._delimiter))
        except csv.Error as error:
            raise ValueError(str(error)) from None


class JsonFile:
    """This is `metrics.json`: an object, a list of them, or several in a row. It may be written again at any time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._version = (0, 0)
        self._entries: List[Pairs] = []

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        """Yield the entries that are new since the last call."""
        info = os.stat(self.path)
        if (info.st_size, info.st_mtime_ns) == self._version:
            return
        if info.st_size > _LARGEST_DOCUMENT:
            raise ValueError(f"it is over {_LARGEST_DOCUMENT >> 20} MB")
        entries: List[Pairs] = []
        try:
            for entry in self._parse(files.read_bytes(self.path)):
                entries.append(entry)
        except (ValueError, RecursionError) as error:
            if not has_ended:  # It may be half written.
                return
            yield from entries[len(self._entries) :]
            raise ValueError(str(error)) from None
        self._version = info.st_size, info.st_mtime_ns
        if entries:
            former, self._entries = self._entries, entries
            yield from entries[len(former) :] if len(entries) > 1 or entries == former else entries

    def _parse(self, data: bytes) -> Iterator[Pairs]:
        text, at = data.decode(json.detect_encoding(data), "replace").strip(), 0
        while at < len(text):
            value, at = dicts.decode(text, at)
            for entry in value if isinstance(value, list) else [value]:
                yield from _as_records(list(dicts.flatten(entry, lists=True)))
            while text[at : at + 1].isspace():
                at += 1


class TrainerStateFile(JsonFile):
    """This is the `trainer_state.json` of Hugging Face's Trainer."""

    def _parse(self, data: bytes) -> Iterator[Pairs]:
        state = json.loads(data, parse_int=float)
        history = state.get("log_history") if isinstance(state, dict) else None
        return (list(dicts.flatten(entry)) for entry in (history if isinstance(history, list) else []))


def _as_records(pairs: Pairs) -> List[Pairs]:
    """Return a record for each position in the lists of an object such as `{"loss": [2, 1], "acc": [0, 1]}`."""
    records: List[Pairs] = []
    counts = dict.fromkeys(dict(pairs), 0)
    for name, value in pairs:
        if counts[name] == len(records):
            records.append([])
        records[counts[name]].append((name, value))
        counts[name] += 1
    return records


def _with_split(record: Any, pairs: Pairs) -> Pairs:
    """Add each result under the name of its split too, for a record such as `{"split": "val", "loss": 1}`."""
    keys = ("split", "phase", "mode", "stage") if isinstance(record, dict) else ()
    split = next((record[key] for key in keys if isinstance(record.get(key), str)), "")
    if not re.fullmatch(names.SPLIT, split, re.IGNORECASE):
        return pairs
    qualified = ((fields.under_heading(name, split), value) for name, value in pairs)
    return pairs + [(name, value) for name, value in qualified if name]
