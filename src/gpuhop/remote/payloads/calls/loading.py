"""This module reads a call from `calls.bin`, and unpickles it."""

import contextlib
import functools
import importlib.util
import io
import os
import pickle
import sys
import types
from typing import Any, Callable, Dict, Iterator, List, NoReturn

from ...jobdir import calls, paths
from ...jobdir.calls import CallSettings, Extents
from ...jobdir.payloads import PACKAGE
from ...system import files
from ...system.files import Json
from ..warm import modules
from .definitions import Definitions

_ON_THE_CLIENT = "gpuhop.remote."


def is_client_version(version: str) -> bool:
    return version == "{}.{}".format(*sys.version_info)


def check_python(client_version: str, by_value: str) -> None:
    """Exit unless this Python can run bytecode of the client's. `by_value` names what comes as bytecode."""
    if not is_client_version(client_version):
        sys.exit(
            f"the job's Python is {sys.version.split()[0]} and yours is {client_version}, so "
            f"{by_value} cannot be sent: its code would travel as bytecode. Move it to a module of "
            "the project and import it from there, or choose a matching Python with `python=`"
        )


class Loader:
    """A loader turns the records of calls into functions that take no arguments."""

    def __init__(self, folder: str, settings: CallSettings) -> None:
        self._path = f"{folder}/{paths.CALLS}"
        self._settings = settings
        copies = (f"{folder}/{paths.WORK}/{os.environ['GPUHOP_TASK']}", f"{folder}/{paths.CODE}")
        self._project = next(filter(os.path.isdir, copies), None)
        self._definitions = Definitions(self._translate_path)
        self._import_path: Extents = ()
        self._function: Any = None  # That of the last call, and where it came from.
        self._function_extents: Extents = ()

    def load(self, offset: int) -> Callable[[], object]:
        """Return the call whose record is at that offset."""
        with open(self._path, "rb", buffering=0) as file:  # Anew, so that NFS shows what has been added.
            return self._load(file, calls.read_fields(file.fileno(), offset))

    def load_fields(self, fields: Json) -> Callable[[], object]:
        """Return the call that has these fields."""
        with open(self._path, "rb", buffering=0) as file:
            return self._load(file, fields)

    def _load(self, file: io.FileIO, fields: Json) -> Callable[[], object]:
        if fields.get("by_value"):
            check_python(self._settings.python, fields["by_value"])
        if fields["path"] != self._import_path:
            self._import_path = fields["path"]
            self._extend_path(files.loads(_open_extents(file, self._import_path).read()))
        with _loading():
            # A closure, or any other callable, may hold state, of which each call gets a fresh copy.
            is_plain = isinstance(self._function, types.FunctionType) and not self._function.__closure__
            if fields["function"] != self._function_extents or not is_plain:
                self._function = _Unpickler(file, fields["function"], self._definitions).load()
                self._function_extents = fields["function"]
            unpickler = _Unpickler(file, fields["arguments"], self._definitions)
            names = fields.get("keywords", ())
            count = fields["count"]
            values = {position: unpickler.load() for position in fields.get("order") or range(count + len(names))}
        arguments = [values[position] for position in range(count)]
        keywords = {name: values[position] for position, name in enumerate(names, count)}
        return functools.partial(self._function, *arguments, **keywords)

    def _translate_path(self, path: str) -> str:
        """Translate a path in the client's project to the same path in this task's copy of the project."""
        root = self._settings.root
        is_inside = f"{path}/".startswith(root + "/") and "-packages" not in path
        return self._project + path[len(root) :] if self._project and is_inside else path

    def _extend_path(self, client_path: Json) -> None:
        folders = client_path["all" if self._settings.uses_client_python else "own"]
        _put_first([folder for folder in map(self._translate_path, folders) if folder not in sys.path])
        if "gpuhop" not in sys.modules and importlib.util.find_spec("gpuhop") is None:
            sys.modules["gpuhop"] = _GpuhopStub("gpuhop")


def _put_first(folders: List[str]) -> None:
    """Put the folders first on `sys.path`, and unload any module of the same name that a fork server has loaded."""
    sys.path[:0] = folders
    for folder in (folder for folder in folders if os.path.isdir(folder) and "-packages" not in folder):
        for entry in os.listdir(folder):
            name = entry[:-3] if entry.endswith(".py") else entry
            is_module = name in sys.modules and (name != entry or os.path.exists(f"{folder}/{entry}/__init__.py"))
            if is_module and name != "__main__" and not modules.file_of(sys.modules[name]).startswith(f"{folder}/"):
                for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                    del sys.modules[loaded]


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    """Mark the time in which a module that starts a job as it is imported must be refused."""
    os.environ[calls.LOADING_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[calls.LOADING_VARIABLE]


class _ExtentReader(io.RawIOBase):
    """This reads some extents of a file, one after another."""

    def __init__(self, file: io.FileIO, extents: Extents) -> None:
        self._file = file
        self._extents = iter(extents)
        self._offset = self._left = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            self._offset, self._left = next(self._extents, (0, 0))
        self._file.seek(self._offset)
        size = self._file.readinto(memoryview(buffer)[: self._left]) or 0
        self._offset += size
        self._left -= size
        return size


def _open_extents(file: io.FileIO, extents: Extents) -> io.BufferedReader:
    return io.BufferedReader(_ExtentReader(file, extents))


class _Unpickler(pickle.Unpickler):
    """This unpickler loads what the client pickled, with the cloudpickle that is bundled in `runner.pyz`."""

    def __init__(self, file: io.FileIO, extents: Extents, definitions: Definitions) -> None:
        super().__init__(_open_extents(file, extents))
        self._wrappers: Dict[str, Callable[..., Any]] = {
            "_make_function": definitions.make_function,
            "_function_setstate": definitions.restore_function,
            "_class_setstate": definitions.restore_class,
        }

    def find_class(self, module: str, name: str) -> Any:
        """Redirect the names of cloudpickle and gpuhop to `runner.pyz`, since the job may have neither installed."""
        if module.startswith(_ON_THE_CLIENT):
            return super().find_class(f"{PACKAGE}.{module[len(_ON_THE_CLIENT) :]}", name)
        if module.partition(".")[0] != "cloudpickle":
            return super().find_class(module, name)
        found = super().find_class(f"{PACKAGE}.{module}", name)
        return functools.partial(self._wrappers[name], found) if name in self._wrappers else found


class _GpuhopStub(types.ModuleType):
    """This stub replaces `gpuhop` where it is not installed, so that a module with `import gpuhop` still loads."""

    def __getattr__(self, name: str) -> Any:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise RuntimeError(f'gpuhop.{name} was called inside a job. Put it under `if __name__ == "__main__":`')

        if name.startswith("_"):
            raise AttributeError(name)
        return type(name, (Exception,), {}) if name[0].isupper() else refuse
