"""Make one call of `gpuhop.map`, and store what it returns or raises."""

import contextlib
import functools
import importlib
import importlib.util
import io
import operator
import os
import pickle
import re
import sys
import traceback
import types
from typing import Any, Callable, List, NoReturn, Optional, Tuple

from ..jobdir import calls, paths
from ..jobdir.payloads import PACKAGE
from ..system import files
from ..system.files import Json
from .warm import modules

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def main() -> NoReturn:
    """Make this task's call. With the argument `check`, only check that this Python can load it."""
    out, task = os.environ["GPUHOP_OUT"], int(os.environ["GPUHOP_TASK"])
    folder = os.path.dirname(os.path.dirname(out))
    with open(f"{folder}/{paths.CALLS}", "rb") as file:
        entries = [calls.read_entry(file, number) for number in (calls.HEADER, calls.FUNCTION, calls.FIRST_CALL + task)]
    header = files.unpack(entries.pop(0), paths.CALLS)
    is_same_python = header["python"] == "{}.{}".format(*sys.version_info)
    if header["needs_same_python"] and not is_same_python:
        sys.exit(
            f"the job's Python is {sys.version.split()[0]} and yours is {header['python']}, so "
            f"{header['needs_same_python']} cannot be sent: its code would travel as bytecode. Move it to a module of "
            "the project and import it from there, or choose a matching Python with `python=`"
        )
    if sys.argv[1:] == ["check"]:
        sys.exit(0)
    copy = next(filter(os.path.isdir, (f"{folder}/{paths.WORK}/{task}", f"{folder}/{paths.CODE}")), None)

    def translate_path(path: str) -> str:
        """Translate a path in the client's project to the same path in this task's copy of the project."""
        is_inside = f"{path}/".startswith(header["root"] + "/") and "-packages" not in path
        return copy + path[len(header["root"]) :] if copy and is_inside else path

    _extend_path([path for path in map(translate_path, header["path"]) if path not in sys.path])
    result = _Result(f"{out}/{calls.RESULT}", by_value=is_same_python)
    try:
        function, arguments = _load(entries, translate_path)
        value = function(*arguments)
    except (Exception, SystemExit) as error:
        trace = error.__traceback__.tb_next if error.__traceback__ else None  # Without this frame.
        result.store_error(error.with_traceback(trace))
        sys.exit(calls.RAISED_EXIT)
    try:
        result.store({}, value)
    except Exception as error:
        result.store_error(error, "its result cannot be pickled")
        sys.exit(calls.RAISED_EXIT)
    sys.exit(0)


def _extend_path(folders: List[str]) -> None:
    """Put the folders first on `sys.path`, and unload any module of the same name that a fork server has loaded."""
    sys.path[:0] = folders
    for folder in (folder for folder in folders if os.path.isdir(folder) and "-packages" not in folder):
        for entry in os.listdir(folder):
            name = entry[:-3] if entry.endswith(".py") else entry
            is_module = name in sys.modules and (name != entry or os.path.exists(f"{folder}/{entry}/__init__.py"))
            if is_module and name != "__main__" and not modules.file_of(sys.modules[name]).startswith(f"{folder}/"):
                for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]


class _Unpickler(pickle.Unpickler):
    """This unpickler loads what the client pickled, with the cloudpickle that is bundled in `runner.pyz`."""

    def __init__(self, data: bytes, translate_path: Callable[[str], str]) -> None:
        super().__init__(io.BytesIO(data))
        self._translate_path = translate_path

    def find_class(self, module: str, name: str) -> Any:
        """Redirect cloudpickle's names to the bundled copy, since the job may have another release, or none."""
        if module.partition(".")[0] != "cloudpickle":
            return super().find_class(module, name)
        found = super().find_class(f"{PACKAGE}.{module}", name)
        return functools.partial(self._restore, found) if name.endswith("_setstate") else found

    def _restore(self, set_state: Any, definition: Any, state: object) -> None:
        """Restore a function or class that was pickled by value, and translate its `__file__`.

        What the script defined is also put in `__main__`, where `torch.save` and `multiprocessing` look it up by name.
        """
        set_state(definition, state)
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
        if getattr(definition, "__globals__", {}).get("__file__"):
            definition.__globals__["__file__"] = self._translate_path(definition.__globals__["__file__"])


class _GpuhopStub(types.ModuleType):
    """This stub replaces `gpuhop` where it is not installed, so that a module with `import gpuhop` still loads."""

    def __getattr__(self, name: str) -> Any:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f'gpuhop.{name} was called inside a job. Put it under `if __name__ == "__main__":`')

        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (Exception,), {}) if name[0].isupper() else refuse


def _load(entries: Any, translate_path: Callable[[str], str]) -> Tuple[Callable[..., object], Any]:
    """Unpickle the function and its arguments. Each entry is removed from the list, which frees its memory."""
    if "gpuhop" not in sys.modules and importlib.util.find_spec("gpuhop") is None:
        sys.modules["gpuhop"] = _GpuhopStub("gpuhop")
    os.environ[calls.LOADING_VARIABLE] = "1"
    try:
        return _Unpickler(entries.pop(0), translate_path).load(), _Unpickler(entries.pop(), translate_path).load()
    finally:
        del os.environ[calls.LOADING_VARIABLE]


class _Result:
    """A `_Result` writes the return value or the exception of a call to the task's result file."""

    def __init__(self, path: str, by_value: bool) -> None:
        """Choose the pickler. Without `by_value` no code is pickled, since the client's Python could not read it."""
        self._path = path
        self._pid = os.getpid()
        self._attempt = int(os.environ["GPUHOP_ATTEMPT"])
        self._pickler: Any = pickle
        if by_value:
            self._pickler = importlib.import_module(f"{PACKAGE}.cloudpickle")

    def store(self, header: Json, value: object) -> None:
        if os.getpid() != self._pid:  # The function has forked, and this is its child.
            return
        tmp = f"{self._path}.part"
        try:
            with open(tmp, "wb") as file:
                file.write(b"%d\n" % self._attempt + files.pack(header))
                self._pickler.dump(value, file, protocol=calls.PROTOCOL)
            os.replace(tmp, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(tmp)

    def store_error(self, error: BaseException, explanation: Optional[str] = None) -> None:
        """Print and store an error. With `explanation`, or if it cannot be pickled, only its text is stored."""
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        sys.stderr.write(text)
        summary = traceback.format_exception_only(type(error), error)[-1].strip()
        header = {"error": f"{explanation}: {summary}" if explanation else summary, "traceback": text}
        forms: List[object] = []
        if not explanation and not isinstance(error, (SystemExit, StopIteration)):
            forms = [error, _ExceptionWithoutInit(error, self._picklable)]
        self.store(header, next((form for form in forms if self._round_trips(form, error)), None))

    def _round_trips(self, form: object, error: Optional[BaseException]) -> bool:
        """Tell whether `form` can be pickled and unpickled and, if it is `error` itself, keeps its message.

        Unpickling calls an exception's class with its `args`, which many classes do not expect.
        """
        try:
            copy = pickle.loads(self._pickler.dumps(form, protocol=calls.PROTOCOL))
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
