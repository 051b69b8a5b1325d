"""These functions run one job of a Hydra multirun, whose config the client has composed."""

import functools
import importlib
import os
from typing import Any, Dict, Optional

_multirun: Dict[str, Any] = {}


def set_up(singletons: Any, context: Any, task_function: Any, client_folder: str) -> None:
    """Give this process the state that Hydra has on the client, which works in `client_folder`."""
    importlib.import_module("hydra.core.singleton").Singleton.set_state(singletons)
    importlib.import_module("hydra.core.utils").setup_globals()
    _multirun.update(context=context, task_function=_allowing_exit(task_function))
    hydra = importlib.import_module("hydra.core.global_hydra").GlobalHydra.instance()
    if hydra.is_initialized():
        _move_search_path(hydra.config_loader(), client_folder)


def _move_search_path(loader: Any, client_folder: str) -> None:
    """Have a job that calls `compose` itself find the config files in its copy of the project."""
    search_path = loader.get_search_path()
    for element in search_path.get_path():
        folder = element.path.rpartition("file://")[2]
        moved = os.path.abspath(os.path.relpath(folder, client_folder)) if os.path.isabs(folder) else ""
        if os.path.isdir(moved):
            element.path = f"file://{moved}"
    loader.repository.initialize_sources(search_path)


def run(config: Any, writes_in_place: bool, subfolder: Optional[str]) -> Any:
    """Return the job's `JobReturn`, or raise what the job has raised, so that its task fails.

    Unless it `writes_in_place`, the sweep's folder is the task's output folder, which the client downloads. Any
    `subfolder` replaces `hydra.sweep.subdir`.
    """
    omegaconf = importlib.import_module("omegaconf")
    with omegaconf.read_write(config.hydra), omegaconf.open_dict(config.hydra):
        if not writes_in_place:
            config.hydra.sweep.dir = os.environ["GPUHOP_OUT"]
            config.hydra.runtime.cwd = os.getcwd()
            if subfolder:
                config.hydra.sweep.subdir = subfolder
    returned = importlib.import_module("hydra.core.utils").run_job(
        task_function=_multirun["task_function"],
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=_multirun["context"],
    )
    returned.return_value  # noqa: B018  Reading it raises the job's exception.
    return returned


def _allowing_exit(task_function: Any) -> Any:
    """Wrap the program's function, so that a job which calls `sys.exit(0)` has succeeded."""

    @functools.wraps(task_function)
    def wrapper(config: Any) -> Any:
        try:
            return task_function(config)
        except SystemExit as error:
            if error.code:
                raise
            return None

    return wrapper
