"""These functions make a forked process behave as `python ...` would have, from its start to its exit."""

import atexit
import contextlib
import gc
import importlib.machinery
import io
import os
import re
import runpy
import signal
import sys
from typing import Any, Callable, List, Set

from ...system.files import Json
from . import imports
from .learning import Learner
from .modules import file_of, is_library
from .protocol import ForkRequest

_OPEN = {"<": os.O_RDONLY, ">": os.O_WRONLY | os.O_CREAT | os.O_TRUNC, ">>": os.O_WRONLY | os.O_CREAT | os.O_APPEND}
_THREAD_SETTERS = [
    *(f"{prefix}openblas_set_num_threads{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")),
    "MKL_Set_Num_Threads",
    "omp_set_num_threads",
]


def first_folder(mode: str, target: str, cwd: str) -> str:
    """Return the folder that Python would put first on `sys.path` for this script, `-m` module or `-c` code."""
    if mode == "-c":
        return ""
    if mode == "-m":
        return os.path.realpath(cwd)
    return os.path.dirname(os.path.realpath(os.path.join(cwd, target)))


def run(
    request: ForkRequest, fds: List[int], adds_folder: bool, learner: Learner, report: Callable[[Set[str]], None]
) -> None:
    """Run the task in this fork, and exit with its code. `fds` are the log, and then what the task is to inherit."""
    code = 1
    try:
        inherited = set(sys.modules)
        try:
            _apply_request(request, fds)
        except OSError as error:
            sys.stderr.write(f"gpuhop: {error.filename}: {error.strerror}\n")
            return
        if adds_folder:
            sys.path.insert(0, first_folder(request.mode, request.arguments[0], os.getcwd()))
        with imports.recording_writes() as written, learner.watching():
            code = _run_main(request)
        report(written)
        code = _shut_down(inherited, code)
    finally:
        os._exit(code & 0xFF)


def _apply_request(request: ForkRequest, fds: List[int]) -> None:
    """Give this process the task's output, variables, cores, working folder and redirections."""
    os.dup2(fds[0], 1)
    os.dup2(fds[0], 2)
    os.close(fds[0])
    if request.has_input:
        os.dup2(fds[1], 0)
        os.close(fds[1])
    for name, value in request.env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    if request.copy and os.spawnvp(os.P_WAIT, "sh", request.copy.argv):
        os._exit(1)
    os.chdir(os.path.join(request.copy.folder, request.folder) if request.copy else request.cwd)
    if request.copy or request.folder != ".":
        os.environ.update(OLDPWD=os.environ["PWD"], PWD=os.getcwd())
    for fd, how, path in request.redirects:
        opened = os.dup(int(path)) if how == "&" else os.open(path, _OPEN[how], 0o666)
        os.dup2(opened, fd)
        os.close(opened)
    threads = request.env.get("OMP_NUM_THREADS")
    if threads:
        _set_threads(int(threads))
    _reset_inherited_state()


def _set_threads(count: int) -> None:
    """Set the thread count of the loaded math libraries, which have already read OMP_NUM_THREADS."""
    with contextlib.suppress(ImportError, OSError), open("/proc/self/maps") as maps:
        import ctypes

        for path in set(re.findall(r"(?m)/\S*/lib\w*(?:openblas|mkl_rt|omp)[^/\s]*$", maps.read())):
            for setter in filter(None, (getattr(ctypes.CDLL(path), name, None) for name in _THREAD_SETTERS)):
                setter(min(count, len(os.sched_getaffinity(0))) if "blas" in setter.__name__ else count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


def _reset_inherited_state() -> None:
    """Reset the state of `multiprocessing` and `weakref` that a new process would not have inherited."""
    modules = sys.modules
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "weakref" in modules:  # What the imports made belongs to the server.
        for info in modules["weakref"].finalize._registry.values():
            info.atexit = False


def _run_main(request: ForkRequest) -> int:
    """Run the script, module or code as `__main__`. Return its exit code, or minus the signal to die of."""
    mode = request.mode
    target, *rest = request.arguments
    main = _new_main()
    sys.argv[:] = [target if mode == "script" else mode, *rest]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[-2:] = request.arguments if mode == "script" else [mode, *request.arguments]
    try:
        if mode == "-m":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif mode == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), main)
        else:
            path = os.path.join(os.getcwd(), target) if sys.version_info >= (3, 9) else target
            main.update(
                __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
            )
            with open(path, "rb") as file:
                source = file.read()
            exec(compile(source, path, "exec", dont_inherit=True), main)
    except SystemExit as system_exit:
        return _exit_code(system_exit.code)
    except BaseException as error:
        trace = error.__traceback__.tb_next if error.__traceback__ else None  # Without this frame.
        try:
            sys.excepthook(type(error), error.with_traceback(trace), trace)
        except SystemExit as system_exit:
            return _exit_code(system_exit.code)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _new_main() -> Json:
    """Replace `__main__` with a copy, and return its namespace.

    The server's own is in use until the end, and so would never release the task's objects.
    """
    main = type(sys)("__main__")
    vars(main).update(vars(sys.modules["__main__"]))
    sys.modules.update({name: main for name in ("__main__", "__mp_main__") if name in sys.modules})
    return vars(main)


def _exit_code(code: object) -> int:
    """Return the exit code for the argument of `sys.exit`. As in Python, a message is printed and gives 1."""
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1


def _shut_down(inherited: Set[str], code: int) -> int:
    """Do what Python does at exit, and return the final exit code.

    Only the task's own objects are finalised, since tearing down PyTorch costs half a second.
    """
    with contextlib.suppress(KeyError):
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    with contextlib.suppress(Exception):  # Under MPS, leaving with work under way can harm the other clients.
        if sys.modules["torch.cuda"].is_initialized():
            sys.modules["torch.cuda"].synchronize()
    is_flushed = _flush(sys.stdout, sys.stderr)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    if "threading" in sys.modules:  # Python would stop daemon threads here. These may meet a closed file.
        sys.modules["threading"].excepthook = lambda arguments: None  # type: ignore[attr-defined]
    _finalize_objects([name for name in sys.modules if name not in inherited] + ["__main__", "__mp_main__"])
    _flush(sys.stdout, sys.stderr)
    with contextlib.suppress(KeyError, OSError, AttributeError):
        sys.modules["ctypes"].CDLL(None).fflush(None)
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if is_flushed else 120


def _finalize_objects(new: List[str]) -> None:
    """Drop the task's own modules, so that `__del__` runs, and then close the files that are left."""
    own = {name for name in new if not is_library(name, file_of(sys.modules.get(name)))}
    _flush(*reversed(_open_files()))  # A collection could close a file before the buffer that writes to it.
    for name in own:
        sys.modules.pop(name, None)
    gc.collect()
    objects = gc.get_objects()  # What a library or a thread still holds.
    kinds = {kind for kind in set(map(type, objects)) if kind.__module__ in own and hasattr(kind, "__del__")}
    for each in (each for each in objects if type(each) in kinds):
        with contextlib.suppress(Exception):
            each.__del__()
    newest_first = reversed(_open_files())
    for file in sorted(newest_first, key=_depth):
        with contextlib.suppress(Exception):
            if file.fileno() > 2:
                file.close()


def _open_files() -> List[Any]:
    """Return the task's file objects. The server's objects are frozen, so the collector does not list them."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    return [each for each in objects if type(each) in kinds]


def _depth(file: object) -> int:
    """Return a sort key that closes outer layers first: text, then a compressor, then a buffer, then the raw file."""
    layers: Any = (io.TextIOWrapper, (io.BufferedWriter, io.BufferedRandom), io.FileIO)
    return next((2 * depth for depth, layer in enumerate(layers) if isinstance(file, layer)), 1)


def _flush(*streams: Any) -> bool:
    """Flush the streams that are open, and tell whether all of that worked."""
    is_flushed = True
    for stream in filter(None, streams):
        try:
            if not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            is_flushed = False
    return is_flushed
