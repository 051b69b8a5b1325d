"""Import libraries ahead of the tasks, and notice when a task would have seen them differently."""

import contextlib
import importlib.util
import itertools
import os
import re
import signal
import sys
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Mapping, Optional, Set

from ...jobdir.payloads import PACKAGE
from .modules import file_of, is_installed, is_library, is_standard
from .scripts import ANY_VARIABLE, Script

if TYPE_CHECKING:
    from .generators import Generators

# Read by the interpreter or by compiled libraries as they load, where no hook sees it.
_READ_AT_START = re.compile(r"PYTHON|LD_|LC_|LANG$|TZ$|HOME$|MALLOC_|GLIBC_|UV_|VIRTUAL_ENV$")
_READ_AT_LOAD = re.compile(r"G?OMP_|KMP_|MKL_|OPENBLAS_|NPY_|(PY)?TORCH_|ATEN_|(ONE)?DNNL?_|CUDNN_|XLA_|JAX_|TF_|GLOG_")
_READ_LATER = ("JAX_COORDINATOR_ADDRESS", "JAX_LOCAL_DEVICE_IDS")  # By `jax.distributed`. Each slot has its own.
_COMPILED = {"numpy", "torch", "jax", "tensorflow"}
_NOT_INITIALIZED = 3
_HANG_SECONDS = 10


class CannotFork(Exception):
    """This exception says why a task cannot be forked from this server.

    `module` is the import to blame. `must_restart` says that the server cannot be used any more.
    """

    def __init__(self, why: str, module: str = "", must_restart: bool = False) -> None:
        super().__init__(why)
        self.module = module
        self.must_restart = must_restart


class NotShareable(CannotFork):
    """Each task can make this import for itself, and the imports before it can still be made ahead."""


class Libraries:
    """This class imports libraries into the server, and checks that tasks can share them."""

    def __init__(self) -> None:
        # Python has imported these before it looks beside any script.
        self._at_start = set(itertools.takewhile(lambda name: name != PACKAGE, sys.modules))
        self._reads: Dict[str, str] = {}  # Each variable, and the import that read it first.
        self._tried: Set[str] = set()
        self._is_checked = True
        self._imported: List[str] = []
        self._classified = 0  # How many of those had been imported when the generators were last classified.
        self._generators: Optional[Generators] = None

    def load(self, name: str, must_be_at: Optional[str] = None, is_preload: bool = False) -> None:
        """Import a module if it is a library, and raise CannotFork if the import fails or cannot be shared.

        With `must_be_at`, skip a module whose file is another. One that `--preload` asks for need not be a library, and
        must exist.
        """
        if name in sys.modules or name in self._tried:
            return
        parent = name.rpartition(".")[0]
        if parent and (must_be_at or is_preload):
            self.load(parent, is_preload=is_preload)
        self._tried.add(name)
        try:
            spec = importlib.util.find_spec(name) if not parent or parent in sys.modules else None
        except (ImportError, AttributeError, ValueError):
            spec = None
        if spec is None and is_preload and name not in sys.modules:
            raise CannotFork(f"--preload {name} names no module", must_restart=True)
        if not spec:
            return
        path = spec.origin
        if not path:  # A namespace package has only folders.
            folders = list(spec.submodule_search_locations or [])
            path = folders[0] if folders else ""
        if not (is_preload or is_library(name, path)) or must_be_at not in (None, path):
            return
        threads = _python_threads()
        try:
            obstacle = self._import(name)
        except (Exception, SystemExit) as error:
            raise CannotFork(f"importing {name} fails: {error!r}"[:300], name, must_restart=True) from None
        if _has_touched_a_gpu():
            raise CannotFork(f"importing {name} touches CUDA", name, must_restart=True)
        if _python_threads() > threads:
            raise CannotFork(f"importing {name} starts a thread", name, must_restart=True)
        if obstacle:
            raise NotShareable(f"importing {name} {obstacle}", name, must_restart=True)
        self._imported.append(name)
        self._is_checked = False

    def _import(self, name: str) -> str:
        """Import a module, and return what the import did that tasks cannot share, if anything.

        Python's own modules are not watched, since the modules that watch would make every fork slower.
        """
        top = name.partition(".")[0]
        if top == PACKAGE or is_standard(top):
            with self._recording_reads(name):
                __import__(name)
            return ""
        from . import shared_files

        with self._tracked_generators().watching(), self._recording_reads(
            name
        ), shared_files.ImportMonitor() as monitor:
            __import__(name)
        return monitor.obstacle()

    def _tracked_generators(self) -> "Generators":
        from .generators import Generators

        self._generators = self._generators or Generators()
        return self._generators

    def renew_generators(self) -> None:
        """Reseed the unseeded random generators. Call this in each fork."""
        if self._generators:
            self._generators.renew()

    def load_lazy_part(self, name: str, path: Optional[str]) -> None:
        """Import a part of a library that tasks import on first use.

        A task may have seeded its generators by then, so raise CannotFork if the import changes one.
        """
        count = len(self._imported)
        self.load(name, path)
        if len(self._imported) > count and self._generators and self._generators.have_changed():
            raise CannotFork(f"importing {name} seeds a random generator, or draws from one", name, must_restart=True)

    def classify_generators(self) -> None:
        """Find out which random generators the new imports left unseeded, or else raise CannotFork."""
        if self._classified < len(self._imported) and "random" in sys.modules:
            self._classified = len(self._imported)
            if not self._tracked_generators().classify(self._imported):
                why = "its imports seed a random generator, and could not be repeated to see whether the seed is fixed"
                raise CannotFork(why, self._imported[-1], must_restart=True)

    def check_forkable(self, last: str) -> None:
        """Raise CannotFork if PyTorch hangs in a trial fork, as it does once the parent has used OpenMP's threads."""
        if self._is_checked or "torch" not in sys.modules:
            return
        self._is_checked = True
        pid = os.fork()
        if not pid:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_HANG_SECONDS)
            with contextlib.suppress(BaseException):
                sys.modules["torch"].ones(1 << 17).add_(1)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            raise CannotFork(
                "an import computes with OpenMP's threads, which a fork would lack", last, must_restart=True
            )

    def check_variables(self, changes: Mapping[str, Optional[str]]) -> None:
        """Raise CannotFork if `changes`, the task's variables that differ from the server's, would change an import."""
        for name, value in sorted(changes.items()):
            if name in self._reads:
                raise CannotFork(f"their {name} would change the import of {self._reads[name]}", self._reads[name])
            may_differ = name in _READ_LATER or (name == "OMP_NUM_THREADS" and (value or "").isdigit())
            if _READ_AT_START.match(name) or (_READ_AT_LOAD.match(name) and not may_differ):
                raise CannotFork(f"their {name}, which is read at start-up, differs from the first task's")

    def check_script(self, script: Script, learned: Set[str]) -> None:
        """Raise CannotFork if the script sets a variable that could change an import which was made ahead of it."""
        early = {name.partition(".")[0] for name in script.first}
        late = sorted(name for name in (script.named | learned) - early if is_installed(sys.modules.get(name)))
        for name in sorted(script.sets):
            readers: Set[str] = set()
            if name == ANY_VARIABLE:
                readers = script.named.intersection(late)
            elif _READ_AT_LOAD.match(name):
                readers = _COMPILED.intersection(late)
            reader = self._reads.get(name)
            if readers or (reader and reader not in script.first):
                module = min(readers, default=reader or "")
                what = name.replace(ANY_VARIABLE, "variables")
                raise CannotFork(f"the script sets {what}, which could change the import of {module}", module)

    def check_folder(self, folder: str) -> None:
        """Raise CannotFork if a module beside the script would shadow a library that is already imported."""
        for entry in os.listdir(folder):
            name = entry[:-3] if entry.endswith(".py") else entry
            is_taken = name in sys.modules and name not in self._at_start and name not in sys.builtin_module_names
            is_module = is_taken and (name != entry or os.path.exists(f"{folder}/{entry}/__init__.py"))
            if is_module and not file_of(sys.modules[name]).startswith(f"{folder}/{entry}"):
                raise CannotFork(f"the project's {entry} has the name of a module that is already imported")

    @contextlib.contextmanager
    def _recording_reads(self, module: str) -> Iterator[None]:
        """Record the environment variables that are read in this block as read by `module`."""
        kind: Any = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        in_bulk: Set[str] = set()  # A copy of all variables tells nothing.

        def recording_get(environ: Any, name: Any) -> Any:
            # PyTorch parses the list of GPUs afresh each time.
            is_kept = all(sys._getframe(up).f_code.co_name != "_parse_visible_devices" for up in (1, 2, 3))
            if name not in in_bulk and is_kept:
                self._reads.setdefault(os.fsdecode(name), module)
            in_bulk.discard(name)
            return get(environ, name)

        def recording_iterate(environ: Any) -> Any:
            in_bulk.update(iterate(environ))
            return iterate(environ)

        kind.__getitem__, kind.__iter__ = recording_get, recording_iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = get, iterate


@contextlib.contextmanager
def recording_writes() -> Iterator[Set[str]]:
    """Collect the variables that the task's own code sets in this block, which reading its source may have missed."""
    kind: Any = type(os.environ)
    put, written = kind.__setitem__, set()

    def recording_put(environ: Any, name: Any, value: Any) -> None:
        put(environ, name, value)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if "dotenv" in frame.f_code.co_filename or not is_library("", frame.f_code.co_filename):
            written.add(os.fsdecode(name))

    kind.__setitem__ = recording_put
    try:
        yield written
    finally:
        kind.__setitem__ = put


def _python_threads() -> int:
    return len(sys._current_frames())


def _has_touched_a_gpu() -> bool:
    """Tell whether this process has initialised a GPU driver.

    PyTorch's own flag is not enough: `is_available()` starts the driver and does not set it.
    """
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch.cuda"].is_initialized():
            return True
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return True
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED:
            return True
    return os.path.exists("/dev/kfd") and any(
        os.path.realpath(f"/proc/self/fd/{fd}") == "/dev/kfd" for fd in os.listdir("/proc/self/fd")
    )
