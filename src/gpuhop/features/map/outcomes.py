"""This module turns what a call has left into its value or its exception."""

import io
import linecache
import pickle
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...backends.store import JobStore
from ...remote.jobdir import file_access
from ...remote.jobdir.payloads import PACKAGE
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from .pickling import sent_classes

LOG_LINES = 5  # Of a call that crashed, in its error.


class CallFailed(GpuhopError):
    """A call crashed, was cancelled, ran out of time or memory, or gave what could not be pickled or unpickled."""


class RemoteTraceback(Exception):
    """A `RemoteTraceback` holds the traceback of an exception raised in a job, as that exception's `__cause__`."""


class CallOutcome(NamedTuple):
    """A `CallOutcome` is a call's value or its error, or says that the job ended before the call did."""

    value: Any = None
    error: BaseException | None = None
    is_unfinished: bool = False
    is_of_initializer: bool = False  # Whether the error came from its worker's initializer.


class Ending(NamedTuple):
    """An ending is what the journal says of a call's last attempt."""

    job: str
    task: int
    state: str
    exit_code: int | None = None
    cause: str | None = None
    log_tail: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"call {self.task} of job {self.job}"


def check_is_private(store: JobStore) -> None:
    """Refuse a job folder that is not this user's alone, since unpickling can run code."""
    if not store.is_private():
        raise file_access.not_private(store.real_path)


def outcome_of(ending: Ending, result: bytes) -> CallOutcome:
    """Unpickle a call's result, which is empty if it left none."""
    if ending.state == "cancelled":
        return CallOutcome(error=CallFailed(f"{ending.name} was cancelled"))
    stream = io.BytesIO(result)
    stream.readline()  # Its attempt.
    header = files.unpack(stream.readline(), f"the result of call {ending.task}") if result else {}
    if not result or (ending.state != "succeeded" and "error" not in header):
        return CallOutcome(error=_crash(ending))
    try:
        value = _Unpickler(stream).load()
    except Exception as error:
        value, header = None, {"error": f"its result cannot be unpickled here: {error!r}", **header}
    if "error" not in header:
        return CallOutcome(value)
    raised = value if isinstance(value, BaseException) else CallFailed(f"{ending.name}: {header['error']}")
    if "traceback" in header:
        raised.__cause__ = RemoteTraceback(f"in {ending.name}\n{_with_source(header['traceback']).rstrip()}")
    return CallOutcome(error=raised, is_of_initializer=header.get("is_of_initializer", False))


def _crash(ending: Ending) -> CallFailed:
    """Return the error for a call that left no usable result, with the tail of its log."""
    how = {"timeout": "reached its task_time", "oom": "ran out of memory", "succeeded": "left no result"}.get(
        ending.state, f"crashed with {formatting.exit_code(ending.exit_code or 0)}"
    )
    if ending.state == "failed" and ending.exit_code == 0:
        how = "left no result"
    if ending.cause:
        how = formatting.TASK_FAULTS[ending.cause]
    return CallFailed("\n  | ".join([f"{ending.name} {how}", *ending.log_tail]))


def _with_source(traceback: str) -> str:
    """Add source lines to a traceback, which the job cannot do for a script or a cell that only this machine has."""

    def add(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return re.sub(r'(?m)^  File "(.*)", line (\d+), in .*\n(?!    )', add, traceback)


class _Unpickler(pickle.Unpickler):
    """This unpickler maps the job's copy of cloudpickle to ours, and leaves this program's classes unchanged."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module.removeprefix(f"{PACKAGE}."), name)
        if name != "_class_setstate":
            return found
        # A class of this program's own must not get the job's copies of its methods.
        return lambda kind, state: kind if kind in sent_classes else found(kind, state)
