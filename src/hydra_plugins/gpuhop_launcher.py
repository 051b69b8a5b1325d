"""This plugin adds `hydra/launcher=gpuhop`.

Every Hydra program imports it, so gpuhop is imported only once a multirun uses it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher

# The keywords of `gpuhop.Executor`, with `target` for `on`, which YAML would read as `true`.
SETTINGS = (
    "account",
    "after",
    "allow",
    "cpus",
    "data",
    "debug",
    "env",
    "from_",
    "gpus",
    "gpus_per_task",
    "grace",
    "idle_stop",
    "image",
    "in_place",
    "job",
    "keep",
    "max_cost",
    "max_requeues",
    "max_tasks_per_child",
    "mem",
    "mount",
    "mps",
    "name",
    "no_bind",
    "no_check",
    "node_pool",
    "nodes",
    "notify",
    "on_end",
    "partition",
    "patch",
    "per_gpu",
    "pip",
    "preload",
    "prepare",
    "prepare_again",
    "profile",
    "profile_stacks",
    "profile_window",
    "progress",
    "python",
    "python_env",
    "qos",
    "requeue",
    "retries",
    "save_signal",
    "sbatch",
    "secret",
    "setup",
    "share",
    "slots",
    "smoke",
    "smoke_env",
    "smoke_until",
    "snapshot",
    "stop_on_nan",
    "target",
    "task_dirs",
    "task_idle",
    "task_time",
    "time",
    "wait_for_stock",
    "warm",
    "workdir",
    "yes",
)
_DEFAULTS = {"max_tasks_per_child": 1}


class GpuhopLauncher(Launcher):  # type: ignore[misc]
    """This launcher runs all the batches of a multirun in one gpuhop job."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from gpuhop.api.multirun import Multirun

        with _compact_errors():
            self._multirun = Multirun(self._settings, hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        with _compact_errors():
            return self._multirun.launch(job_overrides, initial_job_idx)


@contextlib.contextmanager
def _compact_errors() -> Iterator[None]:
    """Have Hydra print gpuhop's errors without a traceback."""
    from gpuhop import GpuhopError

    try:
        yield
    except GpuhopError as error:
        raise CompactHydraException(f"gpuhop: error: {error}") from None


_FIELDS = [(name, Any, dataclasses.field(default=_DEFAULTS.get(name))) for name in SETTINGS]
GpuhopLauncherConf = dataclasses.make_dataclass(
    "GpuhopLauncherConf",
    [("_target_", str, dataclasses.field(default=f"{__name__}.GpuhopLauncher")), *_FIELDS],
    namespace={"__module__": __name__},
)
ConfigStore.instance().store(group="hydra/launcher", name="gpuhop", node=GpuhopLauncherConf, provider="gpuhop")
