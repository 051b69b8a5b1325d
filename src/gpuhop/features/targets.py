"""These functions add and remove targets."""

import os
from typing import Any

import tomlkit

from .. import backends
from ..backends import kinds
from ..backends.base import transport_to
from ..config import load, paths, text_files
from ..model import nesting
from ..model.target import Target
from ..remote import schedulers
from ..remote.containers.runtime_commands import SRUN_PLUGINS
from ..remote.host import discovery
from ..remote.system.errors import GpuhopError
from ..remote.system.files import write_atomically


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
    machine = transport_to(provisional).call(discovery.discover, candidates, provisional.settings)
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
    # A login node's `docker` says nothing about the nodes.
    runtimes = [runtime for runtime in machine.runtimes if runtime not in (("docker",) if is_batch else SRUN_PLUGINS)]
    if runtimes:
        table["container"] = runtimes[0]
    if typed.get("container", table.get("container")) == "edf":
        table["mount_home"] = False  # An EDF says what is mounted, and a home folder breaks its SSH hook.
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
