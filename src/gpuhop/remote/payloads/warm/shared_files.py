"""Notice an import whose temporary files, or whose exit handler, tasks could not share."""

import atexit
import contextlib
import os
import sys
import tempfile
import weakref
from typing import Any, Iterator, List, Tuple

_TEMPFILE: Any = tempfile  # Its functions are replaced for a while.
_TRIAL_SECONDS = 10
_DOES_HARM = 3
_REMOVALS = ("os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree")
_OTHER_HARM = ("os.killpg", "os.system", "os.posix_spawn", "subprocess.Popen")
# Many versions of PyTorch make a folder here for code that it generates, which is the same in every task.
_TORCH_TEMPLATES = "torch.distributed.nn.jit.instantiator"


class ImportMonitor:
    """This context manager records the temporary files and the exit handlers of the import that is made within it."""

    def __enter__(self) -> "ImportMonitor":
        self._made: List[str] = []
        self._handlers = _count_exit_handlers()
        self._originals = mkdtemp, mkstemp = _TEMPFILE.mkdtemp, _TEMPFILE._mkstemp_inner

        def recording_mkdtemp(*arguments: Any, **keywords: Any) -> Any:
            self._made.append(mkdtemp(*arguments, **keywords))
            return self._made[-1]

        def recording_mkstemp(*arguments: Any, **keywords: Any) -> Tuple[int, str]:
            fd, path = mkstemp(*arguments, **keywords)
            self._made.append(path)
            return fd, path

        _TEMPFILE.mkdtemp, _TEMPFILE._mkstemp_inner = recording_mkdtemp, recording_mkstemp
        return self

    def __exit__(self, *error: object) -> None:
        _TEMPFILE.mkdtemp, _TEMPFILE._mkstemp_inner = self._originals

    def obstacle(self) -> str:
        """Return what the import did that tasks cannot share, as the end of a sentence, or nothing."""
        torch_folder = getattr(sys.modules.get(_TORCH_TEMPLATES), "_TEMP_DIR", None)
        if torch_folder:
            atexit.unregister(torch_folder.cleanup)
            torch_folder._finalizer.atexit = False
        if any(os.path.lexists(path) for path in self._made if not torch_folder or path != torch_folder.name):
            return "makes a temporary file or folder"
        if _count_exit_handlers() > self._handlers and _exit_handlers_do_harm():
            return "registers an exit handler that removes files or stops processes"
        return ""


def _count_exit_handlers() -> int:
    return atexit._ncallbacks() + len(weakref.finalize._registry)  # type: ignore[attr-defined]


def _exit_handlers_do_harm() -> bool:
    """Tell whether the exit handlers would remove files, or start or stop processes. That needs Python 3.8.

    They are run in a fork, which exits just before the first thing that another task would notice.
    """
    if not hasattr(sys, "addaudithook"):
        return False
    pid = os.fork()
    if not pid:
        with _trial():
            atexit._run_exitfuncs()
    status = os.waitpid(pid, 0)[1]
    return os.WIFEXITED(status) and os.WEXITSTATUS(status) == _DOES_HARM


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    """Run the block silently, with a time limit and under `_audit`, and then exit the process."""
    import signal

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TRIAL_SECONDS)
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        sys.addaudithook(_audit)
        yield
    finally:
        os._exit(0)


def _audit(event: str, arguments: Tuple[Any, ...]) -> None:
    """Exit before an action that would harm another task, and refuse connections and writes to files."""
    if event in _REMOVALS and os.path.lexists(arguments[0]):
        os._exit(_DOES_HARM)
    if event in _OTHER_HARM or (event == "os.kill" and arguments[1]):
        os._exit(_DOES_HARM)
    if event == "socket.connect" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise PermissionError("a trial of exit handlers must leave no trace")
