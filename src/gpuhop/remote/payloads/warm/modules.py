"""Tell where a module comes from: the standard library, an installed package, or the user's own code."""

import functools
import importlib.util
import os
import sys
from typing import Optional

from ...jobdir.payloads import PACKAGE

_STANDARD = os.path.dirname(os.__file__) + "/"


def is_library(name: str, path: Optional[str]) -> bool:
    """Tell whether a module is installed, standard or gpuhop's. Any other is the user's, and runs anew in each task."""
    return name.startswith(PACKAGE + ".") or bool(path and ("-packages/" in path or path.startswith(_STANDARD)))


def is_installed(module: object) -> bool:
    """Tell whether a module's file is under site-packages or dist-packages."""
    return "-packages/" in file_of(module)


def is_standard(top: str) -> bool:
    """Tell whether a top-level name belongs to the standard library."""
    path = origin(top)
    is_inside_python = top in (*sys.builtin_module_names, "__main__") or path == "frozen"
    return is_inside_python or (path.startswith(_STANDARD) and "-packages/" not in path)


@functools.lru_cache(maxsize=None)
def origin(top: str) -> str:
    """Return the file of a top-level module without importing it. It is empty for a namespace or a missing one."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, AttributeError, ValueError):
        return ""
    return spec.origin if spec and spec.origin else ""


def file_of(module: object) -> str:
    """Return a module's file, or "" if it has none, without making a lazy module load."""
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    return path if isinstance(path, str) else ""
