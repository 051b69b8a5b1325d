"""Add, remove and check targets."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tomlkit

from .. import backends
from ..backends.base import Backend, HealthCheck, reach
from ..config import load, paths, text_files
from ..model import nesting
from ..model.parsers import show_size
from ..model.target import POD_KINDS, Target
from ..remote.host import discovery
from ..remote.system.errors import GpuhopError, explain
from ..remote.system.files import Json, write_atomically


class Step(NamedTuple):
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def discover(name: str, typed: dict[str, Any]) -> tuple[dict[str, Any], Json]:
    """The target's table for the config, in which what was typed wins; and all that was found."""
    if typed.get("kind") in POD_KINDS:
        table: dict[str, Any] = {"kind": typed["kind"], **typed}
        backends.connect(validate(name, table))
        return table, {}
    facts = reach(validate(name, {"kind": "slurm", **typed})).call(discovery.discover)
    table = {"kind": typed.get("kind", "slurm" if facts["has_slurm"] else "ssh")}
    if table["kind"] == "slurm" and not facts["has_slurm"]:
        raise GpuhopError(f"sbatch was not found on {facts['host']}, even in a login shell")
    if table["kind"] == "ssh" and "host" not in typed:
        raise GpuhopError("this machine has no Slurm, and is already the target `local`. Give a HOST to add another")
    table.update({key: typed[key] for key in ("host", "ssh_args") if key in typed})
    roomiest = facts["folders"][0]
    table["root"] = roomiest["path"] + ("/.gpuhop" if roomiest["is_home"] else "/gpuhop")
    runtimes = [r for r in facts["runtimes"] if table["kind"] == "slurm" or r not in ("pyxis", "edf")]
    if runtimes:
        table["container"] = runtimes[0]
    if table["kind"] == "slurm":
        with_gpus = [partition for partition in facts["partitions"] if partition["gpus"]]
        if not with_gpus:
            table["gpu_request"] = "none"
        else:
            table["partition"] = max(with_gpus, key=lambda each: (each["default"], "gpu" in each["name"]))["name"]
        if len(facts["accounts"]) == 1:
            table["account"] = facts["accounts"][0]
    table.update(typed)
    validate(name, table)
    return table, facts


def validate(name: str, table: dict[str, Any]) -> Target:
    problems: list[str] = []
    target = load.parse_target(name, table, problems.append)
    if problems:
        raise GpuhopError("\n".join(problems))
    return target


def write(name: str, table: dict[str, Any] | None) -> None:
    """Set a target in the user's config, or with None remove it. Comments and order stay."""
    path = os.path.realpath(paths.user_config())
    exists = os.path.exists(path)
    source = text_files.decode(b"".join(text_files.clean_chunks(path))) if exists else ""
    try:
        nesting.parse_toml(source)
    except ValueError as error:
        raise GpuhopError(f"{path}: {error}") from None
    document = tomlkit.parse(source)
    if name in document.get("targets", {}):
        # What follows a table's last key is part of it to the parser, but is usually about the next one.
        section: Any = document["targets"]
        trailing = _trailing_comments(section[name])
        del section[name]
        source = _restore(source, tomlkit.dumps(document), trailing)
    if table is not None:
        document = tomlkit.parse(source)
        document.setdefault("targets", tomlkit.table(is_super_table=True))[name] = table
        source = tomlkit.dumps(document)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_atomically(path, os.fsencode(source), mode=os.stat(path).st_mode & 0o777 if exists else 0o666)


def _trailing_comments(table: Any) -> str:
    lines = table.as_string().splitlines(keepends=True)
    last_key = max(
        (n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), default=-1
    )
    return "".join(lines[last_key + 1 :]).lstrip("\n")


def _restore(before: str, after: str, comments: str) -> str:
    rest = before.rpartition(comments)[2] if comments else ""
    return after.removesuffix(rest) + comments + rest if after.endswith(rest) else after + comments


def check(target: Target) -> Iterator[Step]:
    """Each step from login to an accepted request. It stops at one that the others depend on."""
    backend = backends.connect(target)
    for proof in ([] if backend.is_mirrored else _of_host(backend)) + backend.health_checks():
        step = _step(proof.name, proof.prove, proof.fix)
        yield step
        if proof.is_vital and not step.ok:
            return


def _of_host(backend: Backend) -> list[HealthCheck]:
    call, settings = backend.transport.call, backend.target.settings
    setup = settings.get("setup", [])

    def check_root() -> str:
        root = backend.transport.root()
        return f"{root} is writable, with {show_size(call(discovery.check_root, root))} free"

    health_checks = [
        HealthCheck("login and Python", lambda: call(discovery.describe_python), is_vital=True),
        HealthCheck("root", check_root, "Free some space, or set `root` to a folder that you can write to"),
    ]
    if setup and not backend.runs_pods:
        health_checks.append(
            HealthCheck("setup", lambda: call(discovery.check_setup, setup), "Mend the target's `setup`")
        )
    if runtime := settings.get("container"):
        fix = "Set `container` to a runtime that is there, or load it in `setup`"
        health_checks.append(HealthCheck("container", lambda: call(discovery.check_runtime, setup, runtime), fix))
    return health_checks


def _step(name: str, prove: Callable[[], str], fix: str | None) -> Step:
    try:
        return Step(name, True, prove())
    except GpuhopError as error:
        return Step(name, False, str(error), fix)
    except OSError as error:
        return Step(name, False, explain(error), fix)
