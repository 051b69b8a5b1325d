"""Run a GPU job, or a sweep of thousands, on the compute you have.

The command, and the names in `__all__`, are the public interface. The sub-packages change without notice.
"""

import importlib
import sys

__version__ = "0.1.0"
__all__ = [
    "CallFailed",
    "Diagnosis",
    "Executor",
    "GpuhopError",
    "Job",
    "JobFailed",
    "Report",
    "Status",
    "Unreachable",
    "get",
    "jobs",
    "map",
    "run",
    "sbatch",
    "sweep",
]

# A user's pickles of the first release's errors name these modules.
for _former in ("client", "client.call_results", "formats", "formats.errors"):
    sys.modules[f"gpuhop.{_former}"] = sys.modules[__name__]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import (
        CallFailed,
        Diagnosis,
        Executor,
        GpuhopError,
        Job,
        JobFailed,
        Report,
        Status,
        Unreachable,
        get,
        map,
        run,
        sbatch,
        sweep,
    )
    from .api import list_jobs as jobs
else:
    # A sub-package takes its name in this namespace when it is first imported, which would hide the function `jobs`.
    importlib.import_module(".jobs", __name__)
    del globals()["jobs"]

    def __getattr__(name: str) -> object:
        """Import the Python interface at first use, which keeps the command quick to start."""
        if name not in __all__:
            raise AttributeError(f"module 'gpuhop' has no attribute '{name}'")
        from . import api

        return api.list_jobs if name == "jobs" else getattr(api, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
