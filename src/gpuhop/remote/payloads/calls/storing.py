"""This module stores what a call returns or raises."""

import functools
import importlib
import io
import operator
import os
import pickle
import re
import sys
import traceback
from typing import Any, Callable, List, Optional

from ...jobdir import calls
from ...jobdir.payloads import PACKAGE
from ...system import files
from ...system.files import Json
from . import tensors

_ADDRESS = re.compile(r"0x[0-9a-f]+")


class ResultWriter:
    """This appends the return value or the exception of one call to its slot's file of results."""

    def __init__(self, path: str, pickles_code: bool) -> None:
        """Choose the pickler. Code is pickled only if the client's Python can read it."""
        self._path = path
        self._pid = os.getpid()
        self._attempt = int(os.environ["GPUHOP_ATTEMPT"])
        self._pickler = _pickler_class(pickles_code)

    def store(self, header: Json, value: object) -> None:
        if os.getpid() != self._pid:  # The function has forked, and this is its child.
            return
        with open(self._path, "ab") as file:
            begin = file.tell()
            try:
                file.write(b"%d\n" % self._attempt + files.pack(header))
                self._pickler(file, calls.PROTOCOL).dump(value)
                file.flush()
            except BaseException:
                file.truncate(begin)
                raise

    def store_error(
        self, error: BaseException, explanation: Optional[str] = None, is_of_initializer: bool = False
    ) -> str:
        """Print and store an error, and return its summary.

        With `explanation`, or if it cannot be pickled, only its text is stored.
        """
        trace = error.__traceback__.tb_next if error.__traceback__ else None  # Without the worker's own frame.
        text = "".join(traceback.format_exception(type(error), error, trace))
        sys.stderr.write(text)
        summary = traceback.format_exception_only(type(error), error)[-1].strip()
        header: Json = {"error": f"{explanation}: {summary}" if explanation else summary, "traceback": text}
        if is_of_initializer:
            header["is_of_initializer"] = True
        forms: List[object] = []
        if not explanation and not isinstance(error, (SystemExit, StopIteration)):
            forms = [error, _ExceptionWithoutInit(error, self._picklable)]
        self.store(header, next((form for form in forms if self._round_trips(form, error)), None))
        return summary

    def _round_trips(self, form: object, error: Optional[BaseException]) -> bool:
        """Tell whether `form` can be pickled and unpickled and, if it is `error` itself, keeps its message.

        Unpickling calls an exception's class with its `args`, which many classes do not expect.
        """
        try:
            pickled = io.BytesIO()
            self._pickler(pickled, calls.PROTOCOL).dump(form)
            copy = pickle.loads(pickled.getvalue())
            return form is not error or _ADDRESS.sub("", str(copy)) == _ADDRESS.sub("", str(error))
        except Exception:
            return False

    def _picklable(self, value: object) -> object:
        """Return the value, or its `repr` if it cannot be pickled."""
        return value if self._round_trips(value, None) else repr(value)


class _ExceptionWithoutInit:
    """This object unpickles as the exception that it wraps, without calling the exception's `__init__`."""

    def __init__(self, error: BaseException, picklable: Callable[[object], object]) -> None:
        self._error = error
        self._picklable = picklable

    def __reduce__(self) -> Any:
        kind = type(self._error)
        base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        state = {name: self._picklable(value) for name, value in vars(self._error).items()}
        return (
            operator.methodcaller("__new__", kind),
            (base,),
            dict(state, args=tuple(map(self._picklable, self._error.args))),
        )


@functools.lru_cache(maxsize=None)
def _pickler_class(pickles_code: bool) -> Any:
    base: Any = importlib.import_module(f"{PACKAGE}.cloudpickle").Pickler if pickles_code else pickle.Pickler

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, thing: object) -> Any:
            if tensors.is_small_view(thing):
                return tensors.reduce_view(thing)
            return super().reducer_override(thing) if pickles_code else NotImplemented

    return Pickler
