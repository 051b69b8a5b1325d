"""These functions run one job of a Hydra multirun, whose config the client has composed."""

import functools
import importlib
import importlib.machinery
import os
import sys
from typing import Any, Dict, List, NamedTuple, Optional

_multirun: Dict[str, Any] = {}


class Program(NamedTuple):
    """This says how the user's program was started."""

    folder: str  # The client's working folder.
    script: Optional[str]  # Its path from that folder, or None in a notebook.
    module: Optional[str]  # Its name, under `python -m`.
    flags: List[str]  # Those of Hydra's that choose the config.


def set_up(singletons: Any, context: Any, task_function: Any, program: Program) -> None:
    """Give this process the state that Hydra has on the client."""
    importlib.import_module("hydra.core.singleton").Singleton.set_state(singletons)
    importlib.import_module("hydra.core.utils").setup_globals()
    _multirun.update(context=context, task_function=_allowing_exit(task_function))
    hydra = importlib.import_module("hydra.core.global_hydra").GlobalHydra.instance()
    if hydra.is_initialized():
        _move_search_path(hydra.config_loader(), program.folder)
    if program.script and os.path.isfile(program.script):
        _set_main_and_argv(program, os.path.abspath(program.script))
    _multirun["argv"] = list(sys.argv)


def _set_main_and_argv(program: Program, script: str) -> None:
    """Name the user's program as this process's own, which `multiprocessing` and Lightning start again for children."""
    main = sys.modules["__main__"]
    main.__file__ = script
    main.__spec__ = importlib.machinery.ModuleSpec(program.module, None) if program.module else None
    sys.argv[:] = [script, *program.flags]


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
    overrides = omegaconf.OmegaConf.to_container(config.hydra.overrides.task)
    sys.argv[:] = [*_multirun["argv"], *overrides, *(["hydra.mode=RUN"] if "mode" in config.hydra else [])]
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
    # Reading this raises the job's exception.
    _ = returned.return_value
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
