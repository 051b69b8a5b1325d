"""`Calls` turns functions and their arguments into a job's tasks."""

import contextlib
import dis
import functools
import json
import keyword
import os
import re
import shlex
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import backends
from ...backends import kinds
from ...config.paths import project_root
from ...jobs.create import sources
from ...model.log import log
from ...model.options import Options
from ...model.target import Target
from ...remote.host import preflight
from ...remote.jobdir import calls, paths, payloads
from ...remote.system import files, processes
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from .call_file import CallFile, ExtentWriter
from .pickling import Identities, Pickler

SILENCE_SECONDS = 120.0  # How long the job of an `Executor` keeps its GPUs without a word from it.
_LEAST_SHARED_BYTES = 256  # Of an argument. A smaller one costs less to repeat than to remember.
_REMEMBERED_ARGUMENTS = 1024
_RUNNER = f"__import__('os').getenv('GPUHOP_OUT').rsplit('/', 2)[0] + '/{paths.RUNNER}'"
_VERSION = "{}.{}".format(*sys.version_info)
_MAX_HINTS = 50
# The bytecode of a function's start, and of `import` statements.
_IMPORT_STEPS = re.compile(
    r"RESUME|NOP|MAKE_CELL|COPY_FREE_VARS|LOAD_(CONST|SMALL_INT)|IMPORT_\w+|STORE_\w+|SWAP|POP_TOP"
)

Python = str | os.PathLike[str] | Sequence[str] | None


class Call(NamedTuple):
    """A call is a function with its arguments."""

    function: Callable[..., object]
    arguments: Sequence[object] = ()
    keywords: Mapping[str, object] = {}
    parameters: Mapping[str, str] | None = None  # What `status` and `report` show for it, in place of its number.
    stored_function: Json | None = None  # Calls that share this dict, empty at first, pickle their function once.


class Workers(NamedTuple):
    """This describes the processes that make a job's calls."""

    python: Python = None
    most_calls: int | None = 1
    initializer: Call | None = None


class Unpicklable(GpuhopError):
    """A function or an argument cannot be pickled. The cause is the pickler's own error."""


class Calls:
    """`Calls` pickles each call into a file as it is added."""

    def __init__(self, workers: Workers) -> None:
        self.file = CallFile(sources.scratch())
        self.total = 0
        self._workers = workers
        self._root = project_root(os.path.realpath("."))
        self._name = "map"
        self._by_value: str | None = None  # The name of the first function or class that is pickled with its code.
        self._modules: dict[str, None] = {}  # Those that the functions need.
        self._modules_of_arguments: dict[str, None] | None = None  # Those that the arguments of every call need.
        self._identities = Identities()
        self._large_arguments: dict[int, int] = {}  # The size of each by its `id`, the most recently used last.
        self._has_warned = False
        self._initializer: Json | None = None
        if workers.initializer:
            with self.file.record(calls.DATA):
                self._initializer = self._pickle_function(workers.initializer.function, "the initializer")
                self._modules.update(self._pickle_arguments(workers.initializer, self._initializer, "initargs"))

    def add(self, call: Call) -> int:
        """Append a call, and return its number."""
        with self.file.record(calls.CALL) as fields:
            function_fields = call.stored_function or self._pickle_function(call.function, "the function")
            fields.update(function_fields)
            needed = self._pickle_arguments(call, fields, f"the argument of call {self.total}")
        if call.stored_function is not None:
            call.stored_function.update(function_fields)
        shared = self._modules_of_arguments
        self._modules_of_arguments = needed if shared is None else {name: None for name in shared if name in needed}
        if not self.total:
            self._name = _name_of(call.function)
        self.total += 1
        if call.parameters:
            self.file.append(calls.PARAMETERS, task=self.total - 1, values=dict(call.parameters))
        return self.total - 1

    def source(self, takes_more: bool, target: Target, options: Options) -> sources.Source:
        """Return the tasks that make the calls on this target. With `takes_more`, this process goes on adding calls."""
        python, most_calls = self._workers.python, self._workers.most_calls
        check_options(options, most_calls, takes_more)
        has_own_env = bool(options.get("python-env") or options.get("pip"))
        uses_this_python = kinds.of(target).is_local and "image" not in options and python is None and not has_own_env
        interpreter = _command(python) or [sys.executable if uses_this_python else "python3"]
        # An environment is built for this Python's version, unless conda's file pins another.
        is_built_to_match = (
            has_own_env and python is None and not options.get("python-env", "").endswith((".yml", ".yaml"))
        )
        is_same = uses_this_python or is_built_to_match
        needs_python_check = self._by_value and not is_same and not _has_same_python(interpreter, target, options)
        settings = calls.CallSettings(
            _VERSION, self._root, most_calls, self._initializer, uses_this_python, bool(self._by_value)
        )
        if takes_more:
            settings = settings._replace(client=processes.identity(), silence_seconds=SILENCE_SECONDS)
        self.file.commit()
        boot = payloads.boot(_RUNNER, "calls.worker")
        tasks = {
            "argv": [*interpreter, "-c", boot + self._hints()],
            "axes": [{"name": "call", "values": [[0, self.total - 1, 0]]}],
            "is_map": True,
            "calls": settings._asdict(),
            "python_check": [*interpreter, "-c", boot, "check", _VERSION, self._by_value]
            if needs_python_check
            else None,
        }
        return sources.Source(tasks, self.total, None, self._name, self.file.file)

    def _hints(self) -> str:
        """Return code that the worker exits before. It tells the fork server what to import ahead."""
        names = [name for name in {**self._modules, **(self._modules_of_arguments or {})} if _can_follow_import(name)]
        lines = [f"import {name}" for name in names[:_MAX_HINTS]]
        folders = _import_path(tuple(sys.path), self._root)["own"]
        lines += [payloads.FOLDER_COMMENT + json.dumps(os.path.relpath(folder)) for folder in folders]
        return "".join(f"\n{line}" for line in lines)

    def _pickle_function(self, function: Callable[..., object], what: str) -> Json:
        """Store a function, and return the fields that a call of it has."""
        path = ExtentWriter(self.file, 0)
        path.write(files.dumps(_import_path(tuple(sys.path), self._root)))
        writer = ExtentWriter(self.file, 0)
        with self._pickler(writer, what) as pickler:
            pickler.dump(function)
        if not self.total:
            self._modules.update({**pickler.modules, **dict.fromkeys(_leading_imports(function))})
        if pickler.has_copied_a_generator and not self._has_warned:
            self._has_warned = True
            each = "call" if self._workers.most_calls == 1 else "worker"
            log.warning(
                f"{_name_of(function)} uses a random generator that was made outside it, so every {each} gets a copy "
                "that draws the same numbers. If they should differ, make it inside the function"
            )
        fields = {"path": path.extents, "function": writer.extents}
        return {**fields, "by_value": pickler.by_value} if pickler.by_value else fields

    def _pickle_arguments(self, call: Call, fields: Json, what: str) -> dict[str, None]:
        """Store a call's arguments, add them to its fields, and return the modules that they need.

        A pickle's bytes depend on those before it. So a large argument of an earlier call goes first, to stay the same.
        """
        values = [*call.arguments, *call.keywords.values()]
        order = sorted(range(len(values)), key=lambda position: -self._large_arguments.get(id(values[position]), 0))
        writer = ExtentWriter(self.file, _LEAST_SHARED_BYTES)
        with self._pickler(writer, what) as pickler:
            for position in order:
                size_before = writer.size
                pickler.dump(values[position])
                self._note_size(values[position], writer.size - size_before)
        fields.update(arguments=writer.extents, count=len(call.arguments))
        if order != sorted(order):
            fields["order"] = order
        if call.keywords:
            fields["keywords"] = list(call.keywords)
        if pickler.by_value:
            fields.setdefault("by_value", pickler.by_value)
        return pickler.modules

    def _note_size(self, argument: object, size: int) -> None:
        if size >= _LEAST_SHARED_BYTES:
            self._large_arguments[id(argument)] = self._large_arguments.pop(id(argument), size)
            if len(self._large_arguments) > _REMEMBERED_ARGUMENTS:
                del self._large_arguments[next(iter(self._large_arguments))]

    @contextlib.contextmanager
    def _pickler(self, writer: ExtentWriter, what: str) -> Iterator[Pickler]:
        """Yield a pickler, and turn its errors into `Unpicklable`."""
        with_fingerprints = self._workers.most_calls != 1 or bool(self._workers.initializer)
        pickler = Pickler(writer, self._identities, with_fingerprints)
        try:
            yield pickler
        except OSError:
            raise
        except Exception as error:
            raise Unpicklable(f"{what} cannot be pickled, so nothing was started: {error}") from error
        self._by_value = self._by_value or pickler.by_value


def check_options(options: Options, most_calls: int | None, takes_more: bool) -> None:
    """Refuse options that workers, or a job that takes more calls, cannot honour."""
    for option in ("task-dirs", "profile"):
        if options.get(option) and most_calls != 1:
            raise GpuhopError(f"{option.replace('-', '_')} needs a process for each call. Add max_tasks_per_child=1")
    if takes_more and options.get("jobs", 1) > 1:
        raise GpuhopError("an Executor holds one allocation, so it takes no `jobs`. Ask for more `gpus` or `nodes`")


def job_name(text: str) -> str:
    """Return as much of the text as a job's name may have, which may be nothing."""
    return re.sub(r"[^\w.-]", "", text)[:40]


def _name_of(function: Any) -> str:
    return job_name(getattr(getattr(function, "func", function), "__name__", "")) or "map"


def _command(python: Python) -> list[str]:
    if isinstance(python, os.PathLike):
        return [os.fspath(python)]
    return shlex.split(python) if isinstance(python, str) else list(map(os.fspath, python or []))


def _can_follow_import(module: str) -> bool:
    """Tell whether an `import` statement can name the module. `importlib` also takes names such as `01-train`."""
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in module.split("."))


def _leading_imports(function: object) -> list[str]:
    """Return the modules that a function imports before it does anything else."""
    while isinstance(function, functools.partial):
        function = function.func
    names = []
    steps = list(dis.get_instructions(function)) if isinstance(function, types.FunctionType) else []
    for at, step in enumerate(steps):
        if not _IMPORT_STEPS.fullmatch(step.opname):
            break
        if step.opname == "IMPORT_NAME":
            if steps[at - 2].argval:  # Its level. A relative import runs the user's own code.
                break
            names.append(step.argval)
    return names


def _has_same_python(interpreter: list[str], target: Target, options: Options) -> bool:
    """Tell whether the job's Python is known to be of this one's version.

    Where nothing of the job's own changes its Python, the host can be asked, which spares a stage and its queue.
    """
    backend = backends.connect(target)
    if backend.kind.runs_pods or options.keys() & {"image", "setup", "python-env", "pip"} or len(interpreter) > 1:
        return False
    return (
        backend.transport.call(preflight.python_version, target.settings.get("setup", []), interpreter[0]) == _VERSION
    )


@functools.lru_cache(maxsize=1)
def _import_path(entries: tuple[str, ...], root: str) -> dict[str, list[str]]:
    """Return `all` the folders of an import path, and those that are the project's `own`."""
    folders = list(dict.fromkeys(map(os.path.realpath, filter(None, entries))))
    installed = os.path.realpath(sys.base_prefix) + "/lib"
    own = [
        f for f in folders if f"{f}/".startswith(f"{root}/") and "-packages" not in f and not f.startswith(installed)
    ]
    return {"all": folders, "own": own}
