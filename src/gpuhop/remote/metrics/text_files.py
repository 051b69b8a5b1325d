"""These classes yield the records of the CSV and JSON files that loggers write, each from where it last stopped."""

import csv
import json
import os
import re
from typing import Iterator, List, Optional

from ..system import files
from ..system.files import Json
from . import dicts, fields, names
from .appended import AppendedLines
from .names import Pairs

_BLOCK_BYTES = 1 << 18
_LARGEST_DOCUMENT = 16 << 20
_ONE_OF_MANY = re.compile(
    r"(class|label|category|image|sample|file)([ _]?(id|name))?|id|name|model|fold", re.IGNORECASE
)
_NAMED_FOR_METRICS = re.compile(
    r"metric|(?<![a-z])logs?(?![a-z])|history|progress|summary|stats|scalars", re.IGNORECASE
)


class _RecordLines:
    """This is a file with a record on each line. It may be written again, and then only changed records are new."""

    def __init__(self, path: str) -> None:
        self._file = AppendedLines(path)
        self._is_named_for_metrics = bool(_NAMED_FOR_METRICS.search(os.path.basename(path)))
        self._holds_metrics: Optional[bool] = None
        self._first: Optional[Pairs] = None  # Until it is known whether the file holds metrics.
        self._digests: List[int] = []  # Of each record so far.
        self._count = 0

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        if self._holds_metrics is not False and self._file.was_rewritten():
            self._start_again()
        while self._holds_metrics is not False:
            for record in filter(None, map(self._parse, self._file.lines(_BLOCK_BYTES, has_ended))):
                yield from self._judged(record)
            if self._file.is_at_end:
                break
        if has_ended and self._first and self._holds_metrics is None:  # A single row is a result.
            pairs, self._first = self._first, None
            yield pairs

    def _start_again(self) -> None:
        self._file.jump_to(0)
        self._count, self._first = 0, None

    def _judged(self, record: Json) -> Iterator[Pairs]:
        """Yield a record's metrics if they are new, and if the file holds metrics and not other data."""
        pairs = _with_split(record, list(dicts.flatten(record)))
        if pairs and self._holds_metrics is None:
            has_counter = any(names.counter_kind(name.lstrip("_")) for name, _ in pairs)
            if has_counter or (self._is_named_for_metrics and not any(map(_ONE_OF_MANY.fullmatch, record))):
                self._holds_metrics = True
            elif self._first is None:  # It may be the settings, so the second decides.
                self._first = pairs
            else:
                self._holds_metrics = False
        if pairs and self._holds_metrics and self._is_new(pairs):
            yield pairs

    def _is_new(self, pairs: Pairs) -> bool:
        digest, position = hash(repr(sorted(pairs))), self._count
        self._count += 1
        if self._digests[position : position + 1] == [digest]:
            return False
        self._digests[position:] = [digest]
        return True

    def _parse(self, line: str) -> Optional[Json]:
        raise NotImplementedError


class JsonLinesFile(_RecordLines):
    """This is a file with a JSON object on each line."""

    def _parse(self, line: str) -> Optional[Json]:
        parsed = dicts.parse(line.strip("\ufeff \t"))
        return parsed[0] if parsed and isinstance(parsed[0], dict) else None


class CsvFile(_RecordLines):
    """This is a table with a header."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._columns: List[str] = []
        self._delimiter = ","

    def _start_again(self) -> None:
        super()._start_again()
        self._columns = []

    def _parse(self, line: str) -> Optional[Json]:
        if not self._columns:
            self._delimiter = max(",\t;", key=line.count)
            self._columns = [name.strip("\ufeff ") for name in self._cells(line)]
            return None
        cells = self._cells(line)
        return dict(zip(self._columns, cells)) if len(cells) == len(self._columns) else None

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
            yield from self._new_among(entries)
            raise ValueError(str(error)) from None
        self._version = info.st_size, info.st_mtime_ns
        yield from self._new_among(entries)

    def _new_among(self, entries: List[Pairs]) -> List[Pairs]:
        """Return what each entry has that the former version lacked. A single entry that has changed is all new."""
        former = [set(map(repr, entry)) for entry in self._entries] + [set()] * len(entries)
        self._entries = entries or self._entries
        new = [[pair for pair in entry if repr(pair) not in known] for entry, known in zip(entries, former)]
        return entries if len(entries) == 1 and new[0] else new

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
        return (
            dicts.with_true_loss(list(dicts.flatten(entry))) for entry in (history if isinstance(history, list) else [])
        )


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


def _with_split(record: Json, pairs: Pairs) -> Pairs:
    """Add each result under the name of its split too, for a record such as `{"split": "val", "loss": 1}`."""
    keys = ("split", "phase", "mode", "stage")
    split = next((record[key] for key in keys if isinstance(record.get(key), str)), "")
    if not re.fullmatch(names.SPLIT, split, re.IGNORECASE):
        return pairs
    qualified = ((fields.under_heading(name, split), value) for name, value in pairs)
    return pairs + [(name, value) for name, value in qualified if name]
