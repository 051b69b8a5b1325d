"""This is `runner.pyz sampler-python`. It prints the path of a Python that has Optuna, and builds one if need be."""

import contextlib
import os
import signal
import sys
from typing import Optional

from ..jobdir import paths, workspace
from ..system import files
from ..system.commands import run_command, which
from ..system.errors import GpuhopError, explain_any
from . import store
from .spec import parse_spec

VARIABLE = "GPUHOP_SAMPLER_PYTHON"

_TIMEOUT_SECONDS = 120.0
# Importing it would take a second. Version 3 brought the distributions that the helper uses.
_HAS_OPTUNA = "from importlib.metadata import version; assert int(version('optuna').split('.')[0]) >= 3"


def main(folder: str, image: str, job_python: str) -> None:
    """`image` is the one that this runs in, and `job_python` the program that the job's command names; or ""."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that a cut build is removed.
    from .build import InstallerFailed

    try:
        sys.stdout.buffer.write(os.fsencode(with_optuna(job_python) or _own_python(folder, image)))
    except InstallerFailed:
        sys.exit(1)
    except (GpuhopError, OSError) as error:
        sys.exit(explain_any(error))


def with_optuna(job_python: str) -> Optional[str]:
    """Return the first that has Optuna, of the Python that the command names, the project's and that on PATH."""
    for name in filter(None, [job_python, ".venv/bin/python", "python3"]):
        program = os.path.abspath(name) if "/" in name else which(name)
        with contextlib.suppress(OSError):
            if program and not run_command([program, "-c", _HAS_OPTUNA], _TIMEOUT_SECONDS).code:
                return program
    return None


def _own_python(folder: str, image: str) -> str:
    """Return the Python of an environment that holds only Optuna."""
    from .activate import obtain

    root, spec = workspace.root(folder), parse_spec(files.read_json(f"{folder}/{paths.SAMPLER_ENV}"))
    # Any build that runs here will do. The stage that made it may not have had the Python that --setup gives the job.
    for name in store.names(root):
        build = store.find(root, name) if name.startswith(f"{spec.digest}-") else None
        if build and with_optuna(f"{build}/{store.PREFIX}/bin/python"):
            store.mark_used(build)
            return f"{build}/{store.PREFIX}/bin/python"
    return f"{obtain(root, spec, image, folder)}/{store.PREFIX}/bin/python"
