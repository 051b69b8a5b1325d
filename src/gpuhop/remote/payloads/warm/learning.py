"""Learn, from a task, which lazy parts of the server's libraries it imports."""

import contextlib
import sys
from typing import Any, Iterable, Iterator, List, Optional, Set, Tuple

from . import modules

_STANDARD_MODULES_WITH_EFFECTS = ("antigravity", "readline", "rlcompleter", "this")
_MANY_MODULES = 50


class Learner:
    """A learner is an import finder that only records the imports which the server could make for any task.

    That is a part of a package which every task imports, if the package itself has asked for it.
    """

    def __init__(self, loaded: Set[str], certain: Iterable[str]) -> None:
        """Every task imports the modules that are `loaded` in the server, and those that are `certain`."""
        self._shared = loaded  # The task is a fork, so this is its own, and a copy would cost time.
        self._shared.update(certain)
        self._names: List[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record the imports that are made in this block."""
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if not any(self._is_another_library(frame) or self._is_the_tasks_choice(frame) for frame in _stack()):
            self._names.append(name)

    def lazy_imports(self) -> List[Tuple[str, str]]:
        """Return each module's name and file, in the order in which their imports began."""
        pairs = ((name, modules.file_of(sys.modules.get(name))) for name in dict.fromkeys(self._names))
        return [(name, path) for name, path in pairs if path and self._may_be_learned(name, path)]

    def large_libraries(self, among: Set[str]) -> List[str]:
        """Return those of the packages that the task has imported for itself alone, and that are slow to import."""
        packages = [name.partition(".")[0] for name in list(sys.modules)]
        installed = (name for name in sorted(among - self._shared) if modules.is_installed(sys.modules.get(name)))
        return [name for name in installed if packages.count(name) >= _MANY_MODULES]

    def _may_be_learned(self, name: str, path: str) -> bool:
        if "__main__" in name or name in _STANDARD_MODULES_WITH_EFFECTS or not modules.is_library(name, path):
            return False
        return not modules.is_installed(sys.modules[name]) or _package_of(name) in self._shared

    def _is_another_library(self, frame: Any) -> bool:
        name = str(frame.f_globals.get("__name__"))
        is_installed = "-packages/" in frame.f_code.co_filename and name != "__main__"
        return is_installed and _package_of(name) not in self._shared

    def _is_the_tasks_choice(self, frame: Any) -> bool:
        """Tell whether the frame imports a part of a library for the user's code, which another task may not do."""
        if frame.f_code.co_name != "_find_and_load":
            return False
        name = frame.f_locals["name"]
        if not modules.is_installed(sys.modules.get(_package_of(name) or "")):
            return False
        if any(each == name or each.startswith(name + ".") for each in self._shared):
            return False
        while frame.f_back and "importlib" in str(frame.f_globals.get("__name__")):
            frame = frame.f_back
        importer = str(frame.f_globals.get("__name__"))
        return importer == "__main__" or not modules.is_library(importer, frame.f_code.co_filename)


def _stack() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _package_of(name: str) -> Optional[str]:
    """Return the outermost package that is more than a namespace, such as google.protobuf."""
    parts = name.split(".")
    packages = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next((package for package in packages if modules.file_of(sys.modules.get(package))), None)
