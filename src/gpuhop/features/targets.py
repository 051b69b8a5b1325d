"""These functions add, remove and check targets."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tomlkit

from .. import backends
from ..backends import kinds
from ..backends.base import Backend, HealthCheck, transport_to
from ..config import load, paths, text_files
from ..model import nesting
from ..model.parsers import show_size
from ..model.target import Target
from ..remote import schedulers
from ..remote.containers.runtime_commands import SRUN_PLUGINS
from ..remote.host import discovery
from ..remote.system.errors import GpuhopError, explain
from ..remote.system.files import write_atomically


class Step(NamedTuple):
    """A `Step` is the result of one health check of a target."""

    name: str
    ok: bool
    detail: str
    fix: str | None = None


def discover(name: str, typed: dict[str, Any]) -> tuple[dict[str, Any], discovery.Machine | None]:
    """Return the config section for a new target, and what was found on its machine.

    The settings in `typed` override the discovered ones.
    """
    typed_kind = kinds.KINDS.get(typed.get("kind", ""))
    if typed_kind and typed_kind.runs_pods:
        table: dict[str, Any] = {"kind": typed["kind"], **typed}
        backends.connect(validate(name, table))
        return table, None
    by_scheduler = kinds.by_scheduler()
    scheduler = typed_kind.scheduler if typed_kind else None
    candidates = [scheduler] if scheduler else _schedulers_that_take(typed) or list(by_scheduler)
    # A kind with a scheduler takes every setting that one without does.
    provisional = validate(name, {"kind": by_scheduler[candidates[0]], **typed})
    machine = transport_to(provisional).call(discovery.discover, candidates)
    if scheduler and not machine.scheduler:
        command = schedulers.load(scheduler).submit_command
        raise GpuhopError(f"{command} was not found on {machine.host}, even in a login shell")
    table = {"kind": typed.get("kind", by_scheduler.get(machine.scheduler or "", kinds.PLAIN_MACHINE))}
    is_batch = kinds.KINDS[table["kind"]].scheduler is not None
    if not is_batch and "host" not in typed:
        raise GpuhopError("this machine has no Slurm, and is already the target `local`. Give a HOST to add another")
    table.update({key: typed[key] for key in ("host", "ssh_args") if key in typed})
    best = machine.folders[0]
    table["root"] = f"{best.path}/.gpuhop" if best.is_home else f"{best.path}/gpuhop"
    runtimes = [runtime for runtime in machine.runtimes if is_batch or runtime not in SRUN_PLUGINS]
    if runtimes:
        table["container"] = runtimes[0]
    if is_batch and machine.site:
        table.update(machine.site.settings)
    table.update(typed)
    validate(name, table)
    return table, machine


def _schedulers_that_take(typed: dict[str, Any]) -> list[str]:
    """Return the schedulers whose kinds have all of those settings."""
    return [
        scheduler
        for scheduler, kind in kinds.by_scheduler().items()
        if typed.keys() <= {"kind", *(setting.name for setting in kinds.KINDS[kind].settings)}
    ]


def validate(name: str, table: dict[str, Any]) -> Target:
    """Parse a target's config section, or raise with all of its problems."""
    problems: list[str] = []
    target = load.parse_target(name, table, kinds.KINDS, problems.append)
    if problems:
        raise GpuhopError("\n".join(problems))
    return target


def write(name: str, table: dict[str, Any] | None) -> None:
    """Set a target in the user's config, or remove it if `table` is None. Comments and order are kept."""
    path = os.path.realpath(paths.user_config())
    exists = os.path.exists(path)
    source = text_files.decode(b"".join(text_files.clean_chunks(path))) if exists else ""
    try:
        nesting.parse_toml(source)
    except ValueError as error:
        raise GpuhopError(f"{path}: {error}") from None
    document = tomlkit.parse(source)
    if name in document.get("targets", {}):
        # The parser counts comments after a table's last key as part of it, but they are usually about the next table.
        section: Any = document["targets"]
        trailing = _trailing_comments(section[name])
        del section[name]
        source = _restore_comments(source, tomlkit.dumps(document), trailing)
    if table is not None:
        document = tomlkit.parse(source)
        document.setdefault("targets", tomlkit.table(is_super_table=True))[name] = table
        source = tomlkit.dumps(document)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_atomically(path, os.fsencode(source), mode=os.stat(path).st_mode & 0o777 if exists else 0o666)


def _trailing_comments(table: Any) -> str:
    """Return the comments that follow a TOML table's last key."""
    lines = table.as_string().splitlines(keepends=True)
    last_key = max(
        (n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), default=-1
    )
    return "".join(lines[last_key + 1 :]).lstrip("\n")


def _restore_comments(before: str, after: str, comments: str) -> str:
    """Put back into `after` the comments that were deleted from `before` along with a table."""
    rest = before.rpartition(comments)[2] if comments else ""
    return after.removesuffix(rest) + comments + rest if after.endswith(rest) else after + comments


def check(target: Target) -> Iterator[Step]:
    """Run the target's health checks, from login to an accepted request, and yield each result.

    It stops after a failed check that the others depend on.
    """
    backend = backends.connect(target)
    host_checks = [] if backend.kind.is_mirrored else _of_host(backend)
    for health_check in host_checks + backend.health_checks():
        step = _step(health_check.name, health_check.run, health_check.fix)
        yield step
        if health_check.is_required and not step.ok:
            return


def _of_host(backend: Backend) -> list[HealthCheck]:
    """Return the health checks of a target's machine: login, root folder, setup and container runtime."""
    call, settings = backend.transport.call, backend.target.settings
    setup = settings.get("setup", [])

    def check_root() -> str:
        root = backend.transport.root()
        return f"{root} is writable, with {show_size(call(discovery.check_root, root))} free"

    health_checks = [
        HealthCheck("login and Python", lambda: call(discovery.describe_python), is_required=True),
        HealthCheck("root", check_root, "Free some space, or set `root` to a folder that you can write to"),
    ]
    if setup and not backend.kind.runs_pods:
        health_checks.append(
            HealthCheck("setup", lambda: call(discovery.check_setup, setup), "Fix the target's `setup`")
        )
    if runtime := settings.get("container"):
        fix = "Set `container` to a runtime that is there, or load it in `setup`"
        health_checks.append(HealthCheck("container", lambda: call(discovery.check_runtime, setup, runtime), fix))
    return health_checks


def _step(name: str, run_check: Callable[[], str], fix: str | None) -> Step:
    """Run one health check, and turn its error into a failed step."""
    try:
        return Step(name, True, run_check())
    except GpuhopError as error:
        return Step(name, False, str(error), fix)
    except OSError as error:
        return Step(name, False, explain(error), fix)
