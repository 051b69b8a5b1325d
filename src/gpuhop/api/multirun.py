"""A `Multirun` does the work of the Hydra launcher in `hydra_plugins/gpuhop_launcher.py`."""

import argparse
import concurrent.futures
import copy
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext
from omegaconf import OmegaConf, open_dict, read_write

from .. import backends
from ..features.map.calls import Call, job_name
from ..features.map.futures import CallFuture
from ..jobs import fetch
from ..remote.payloads.calls import hydra_job
from ..remote.system.backoff import Backoff
from ..remote.system.errors import GpuhopError
from ..transport import LoginFailed, Unreachable
from ..ui import output
from .context import as_a_command, open_job
from .executor import Executor
from .keywords import MapOptions, to_flags

_log = logging.getLogger("hydra_plugins.gpuhop_launcher")
_CONFIG_FLAGS = ("name", "path", "dir")  # As in --config-name, or -cn.
_CLIENT_PLUGINS = ("launcher", "sweeper")  # The target need not have them installed.


class _HydraJob(NamedTuple):
    """This is a job of Hydra's that has been submitted. Its two folders are on this machine."""

    config: Any
    future: Future[Any]
    sweep_folder: str
    own_folder: str


class Multirun:
    """This composes each job's config here, where the config files are, and runs the jobs on one `Executor`."""

    def __init__(self, settings: Mapping[str, Any], context: Any, task_function: Any, config: Any) -> None:
        setup_globals()
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        self._config = config
        self._loader = context.config_loader = _RememberingLoader(context.config_loader)
        self._sweep_folder = str(config.hydra.sweep.dir)
        self._writers: dict[str, int] = {}
        keywords = {name: _plain(value) for name, value in settings.items()}
        keywords["on"] = keywords.pop("target", None) or keywords.get("on")
        if keywords.get("job") is None:
            keywords["name"] = keywords.get("name") or job_name(config.hydra.job.name) or None
        self._writes_in_place = _uses_live_folder(keywords)
        callbacks = copy.copy(context.callbacks)
        callbacks.callbacks = list(callbacks.callbacks)
        # A job needs no config loader, and this one refers to the configs of all the client's plugins.
        state = _singletons(), HydraContext(None, callbacks), task_function, _program()
        self._executor = _JobExecutor(hydra_job.set_up, state, **keywords)
        context.callbacks.callbacks.append(self)

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[Any]:
        """Run a batch of jobs, and return the `JobReturn` of each once its folder is here."""
        os.makedirs(self._sweep_folder, exist_ok=True)
        _log.info(f"Launching {len(job_overrides)} jobs with gpuhop")
        jobs: list[_HydraJob] = []
        try:
            for number, overrides in enumerate(job_overrides, first_number):
                jobs.append(self._submit(overrides, number))
            if self._executor.job:
                _log.info(f"For their output: gpuhop logs -f {self._executor.job.id}")
            concurrent.futures.wait([job.future for job in jobs])
            self._download(jobs)
        except KeyboardInterrupt:
            self._executor.interrupt()
            self._download(jobs)
            raise
        return list(map(self._job_return, jobs))

    def on_multirun_end(self, **arguments: object) -> None:
        """Give the allocation back. Hydra calls this as a callback; after an error, the interpreter's exit does it."""
        self._executor.shutdown()

    def _submit(self, overrides: Sequence[str], number: int) -> _HydraJob:
        own = filter_overrides(overrides)
        _log.info(f"\t#{number} : {' '.join(own)}")
        config = self._loader.take(self._config, overrides)
        with open_dict(config), read_write(config.hydra):
            config.hydra.job.id = config.hydra.job.num = number
            for name in _CLIENT_PLUGINS:  # As plain values, which need no class of the plugin's.
                values = OmegaConf.to_container(config.hydra[name], enum_to_str=True)
                config.hydra[name] = OmegaConf.create({key: each for key, each in values.items() if each is not None})
        folder, subfolder = _folders(config)
        folder, other_subfolder = folder or self._sweep_folder, None
        own_folder = os.path.join(folder, subfolder or "")
        if os.path.relpath(own_folder, folder).split("/")[0] == "..":  # It would lie outside the task's output folder.
            folder, other_subfolder = os.path.split(os.path.abspath(own_folder))
        arguments = config, self._writes_in_place, other_subfolder
        future = self._executor.submit_call(Call(hydra_job.run, arguments, {}, dict(map(_parameter, own))))
        return _HydraJob(config, future, os.path.abspath(folder), own_folder)

    def _download(self, jobs: list[_HydraJob]) -> None:
        """Download the folders of those jobs to where Hydra would have put them."""
        if self._writes_in_place or not self._executor.job:
            return
        folders = {job.future.task: job.sweep_folder for job in jobs if isinstance(job.future, CallFuture)}
        job_id = self._executor.job.id
        try:
            problems = _fetch_when_reachable(job_id, folders, self._writers)
        except GpuhopError as error:
            problems = [f"the folders of this batch could not be downloaded: {error}"]
        if problems:
            more = f" (and {len(problems) - 1:,} more like it)" if len(problems) > 1 else ""
            output.warn(f"{problems[0]}{more}. For the files of each task: gpuhop fetch {job_id}")

    def _job_return(self, job: _HydraJob) -> Any:
        """Return what the job returned, or a `JobReturn` that holds its exception."""
        config = job.config
        error = job.future.exception()
        if error is None:
            returned = job.future.result()
        else:
            returned = JobReturn(
                overrides=list(config.hydra.overrides.task),
                cfg=OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]),
                hydra_cfg=OmegaConf.masked_copy(config, ["hydra"]),
                task_name=config.hydra.job.name,
                status=JobStatus.FAILED,
            )
            returned.return_value = error
        if returned.working_dir is None or not self._writes_in_place:
            returned.working_dir = job.own_folder if config.hydra.job.chdir else os.getcwd()
        return returned


class _RememberingLoader:
    """This wraps Hydra's config loader, and keeps the configs that a sweeper composes to check them."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._composed: dict[tuple[str, ...], Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def load_sweep_config(self, master_config: Any, sweep_overrides: list[str]) -> Any:
        config = self._composed[tuple(sweep_overrides)] = self._loader.load_sweep_config(master_config, sweep_overrides)
        return config

    def take(self, master_config: Any, overrides: Sequence[str]) -> Any:
        """Return a job's config, which the caller may change."""
        if tuple(overrides) not in self._composed:
            self.load_sweep_config(master_config, list(overrides))
        return self._composed.pop(tuple(overrides))


class _JobExecutor(Executor):
    """This executor takes calls that have parameters, and leaves it to the launcher to download their folders."""

    _downloads_outputs = False

    def submit_call(self, call: Call) -> Future[Any]:
        return self._submit(call)

    def interrupt(self) -> None:
        """Cancel the job, and wait for its end."""
        self._cancel_job()
        self.shutdown()


def _fetch_when_reachable(job_id: str, folders: Mapping[int, str], writers: dict[str, int]) -> list[str]:
    """Call `fetch.fetch_output_folders` until no lost connection interrupts it."""
    backoff = Backoff(0.2, 10.0, factor=2)
    while True:
        try:
            with open_job(job_id) as handle:
                return fetch.fetch_output_folders(handle.store, folders, writers)
        except LoginFailed:
            raise
        except Unreachable:
            backoff.sleep()


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _uses_live_folder(keywords: Mapping[str, Any]) -> bool:
    """Tell whether the jobs will see this program's own folders, and so can write where Hydra says."""
    flags = to_flags(
        "hydra.launcher", MapOptions, {k: v for k, v in keywords.items() if k in MapOptions.__annotations__}
    )
    with as_a_command():
        target, options = backends.load_config().resolve("sweep", keywords.get("job"), flags)
        is_local = backends.connect(target).kind.is_local
    return is_local and not any(map(options.get, ("snapshot", "image", "task-dirs", "workdir", "from")))


def _singletons() -> Any:
    """Return a copy of Hydra's global state, without the configs of the plugins that only the client uses."""
    state = Singleton.get_state()
    for name in _CLIENT_PLUGINS:
        group = state["instances"][ConfigStore].repo["hydra"][name]
        for entry in [entry for entry in group if entry != "basic.yaml"]:
            del group[entry]
    state["instances"].pop(HydraConfig, None)
    return state


def _program() -> hydra_job.Program:
    main = sys.modules["__main__"]
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _CONFIG_FLAGS:
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", dest=name)
    parser.add_argument("-c", nargs="?")  # It would otherwise count as a short form of all three.
    given = vars(parser.parse_known_args(sys.argv[1:])[0])
    flags = [f"--config-{name}={given[name]}" for name in _CONFIG_FLAGS if given[name]]
    return hydra_job.Program(os.getcwd(), script and os.path.relpath(script), spec and spec.name, flags)


def _parameter(override: str) -> tuple[str, str]:
    name, _, value = override.partition("=")
    return name.lstrip("+"), value


def _folders(config: Any) -> list[str | None]:
    """Return a job's `hydra.sweep.dir` and `subdir`, or None for one that only the job itself can resolve."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = config  # For `${hydra:…}`. `set_config` would copy it, and make it read-only.
    try:
        values = [
            OmegaConf.select(config.hydra.sweep, key, throw_on_resolution_failure=False) for key in ("dir", "subdir")
        ]
    finally:
        HydraConfig.instance().cfg = before
    return [None if value is None else str(value) for value in values]
