"""This module hides the differences between the two generations of the `runai` command."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...remote.jobdir.spec import Settings
from ...remote.schedulers import runai
from ...remote.schedulers.runai import Failed, LoggedOut, NoSuchWorkload
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Transport
from ..pods.request import Mount

_SECONDS_TO_END = 20
_TRAINING, _WORKSPACE = ("training", "standard"), ("workspace",)


class Runai:
    """A `Runai` runs the `runai` command through a transport, in the target's project."""

    def __init__(self, transport: Transport, config: Mapping[str, Any]) -> None:
        self._transport = transport
        self.host: str | None = config.get("host")
        self._kinds: dict[str, tuple[str, ...]] = {}
        self._project = ["-p", config["project"]] if "project" in config else []

    @functools.cached_property
    def generation(self) -> int:
        """This is 1 or 2. Both generations call themselves 2.x, so it is inferred from the shape of their output."""
        output = self._transport.call(runai.run, ["version"]).output
        if "runai-cli/" in output:
            return 2
        return 1 if "BuildDate" in output or "--gpu-devices-request" not in self._help else 2

    @functools.cached_property
    def _help(self) -> str:
        return self._help_of(*_TRAINING, "submit")

    @functools.cached_property
    def _all_events(self) -> list[str]:
        """These flags make a description end with the newest event. By default it has only the oldest 50."""
        has_flag = self.generation == 2 and "--event-limit" in self._help_of(*_TRAINING, "describe")
        return ["--event-limit", "-1"] if has_flag else []

    def _help_of(self, *command: str) -> str:
        return self._transport.call(runai.run, [*command, "--help"]).output

    def run(self, arguments: Sequence[str]) -> str:
        """Run `runai`, and return what it printed. Raise `Failed` if it fails."""
        return self._transport.call(runai.output_of, arguments, self.host)

    def submit_arguments(
        self, name: str, image: str, settings: Settings, mounts: list[Mount], as_user: bool, command: list[str]
    ) -> list[str]:
        """Return the arguments of `runai` that submit a workload, and remember the workload's kind."""
        flags = self._v1_flags(settings, mounts) if self.generation == 1 else self._v2_flags(settings, mounts)
        retries = settings.max_requeues if settings.requeue else 0
        flags += ["--large-shm", "--backoff-limit", str(retries)]
        if as_user:
            flags.append("--run-as-user")
        if settings.is_shell and self.generation == 1:
            flags.append("--interactive")
        elif settings.is_shell and "--restart-policy" in self._help_of(*_WORKSPACE, "submit"):
            flags += ["--restart-policy", "Never"]  # Or it could hold its GPU after the shell has ended.
        self._kinds[name] = _WORKSPACE if settings.is_shell else _TRAINING
        return [*self._verb(name, "submit"), name, *self._project, "-i", image, *flags, "--command", "--", *command]

    def describe_arguments(self, name: str) -> list[str]:
        """Return the arguments that describe a workload which `submit_arguments` has just named."""
        return [*self._verb(name, "describe", "job"), name, *self._project, "-o", "json"]

    def phases(self) -> dict[str, str]:
        """Return the lower-case phase of each of gpuhop's workloads, by name. Some releases list only the first 50."""
        if self.generation == 1:
            rows = (line.split() for line in self.run(["list", "jobs", *self._project]).splitlines())
            return {row[0]: row[1].lower() for row in rows if len(row) > 1 and row[0].startswith("gpuhop-")}
        listed = _json(self.run(["workload", "list", "--json", *self._project])).get("workloads") or []
        ours = [row for row in listed if row.get("name", "").startswith("gpuhop-")]
        self._kinds.update({row["name"]: _WORKSPACE if row.get("type") == "Workspace" else _TRAINING for row in ours})
        return {row["name"]: str(row.get("phase") or row.get("status")).lower() for row in ours}

    def describe(self, name: str) -> Json | None:
        """Return a workload's description, or None if there is no such workload."""
        try:
            return _json(self._run_on_workload(name, ["describe", "job"], "-o", "json", *self._all_events))
        except NoSuchWorkload:
            return None

    def log_tail(self, name: str) -> str:
        """Return the last line of a workload's log, or "" if it cannot be read."""
        try:
            return "".join(self._run_on_workload(name, ["logs"], "--tail", "5").splitlines()[-1:])
        except LoggedOut:
            raise
        except Failed:
            return ""

    def delete(self, name: str) -> None:
        with contextlib.suppress(NoSuchWorkload):
            self._run_on_workload(name, ["delete", "job"])

    def forwarder(self, name: str) -> list[str]:
        """Return the command line that forwards a port to a workload. The caller appends LOCAL:REMOTE."""
        self.describe(name)  # This finds out the workload's kind, which `_verb` needs.
        return ["runai", *self._verb(name, "port-forward"), name, *self._project, "--port"]

    def _run_on_workload(self, name: str, verb: list[str], *flags: str) -> str:
        """Run a command on one workload, and return its output.

        The second generation has a separate command for each kind of workload. If the kind is unknown, this tries a
        training workload and then a workspace.
        """
        try:
            return self.run([*self._verb(name, *verb), name, *self._project, *flags])
        except NoSuchWorkload:
            if self.generation == 1 or name in self._kinds:
                raise
        output = self.run([*_WORKSPACE, verb[0], name, *self._project, *flags])
        self._kinds[name] = _WORKSPACE
        return output

    def _verb(self, name: str, verb: str, *noun: str) -> list[str]:
        """Return the subcommand for an action on a workload, as this generation spells it."""
        return [verb, *noun] if self.generation == 1 else [*self._kinds.get(name, _TRAINING), verb]

    def _v1_flags(self, settings: Settings, mounts: list[Mount]) -> list[str]:
        """Return the first generation's flags for resources and mounts."""
        flags = ["-g", f"{settings.gpu_fraction or settings.gpus:g}"] if settings.gpus else []
        if settings.cpus:
            flags += ["--cpu", str(settings.cpus)]
        if settings.mem:
            flags += ["--memory", _megabytes(settings.mem), "--memory-limit", _megabytes(settings.mem)]
        if settings.node_pool:
            flags += ["--node-pools", ",".join(settings.node_pool)]
        for source, path, is_read_only in mounts:
            if source.startswith("/"):
                flags += ["-v", f"{source}:{path}:{'ro' if is_read_only else 'rw'}"]
            else:
                suffix = ":ro" if is_read_only else ""
                flags += ["--pvc", f"{source}:{path}{suffix}"]
        return flags

    def _v2_flags(self, settings: Settings, mounts: list[Mount]) -> list[str]:
        """Return the second generation's flags for resources and mounts."""
        grace = f"{math.ceil(settings.grace) + _SECONDS_TO_END}s"
        flags = ["--termination-grace-period", grace] if "--termination-grace-period" in self._help else []
        if settings.gpu_fraction:
            newer = "--gpu-memory-portion-request"
            portion = [newer] if newer in self._help else ["--gpu-request-type", "portion", "--gpu-portion-request"]
            flags += [*portion, f"{settings.gpu_fraction:g}"]
        elif settings.gpus:
            flags += ["--gpu-devices-request", str(settings.gpus)]
        if settings.cpus:
            flags += ["--cpu-core-request", str(settings.cpus)]
        if settings.mem:
            flags += ["--cpu-memory-request", _megabytes(settings.mem), "--cpu-memory-limit", _megabytes(settings.mem)]
        for pool in settings.node_pool:
            flags += ["--node-pools", pool]
        for source, path, is_read_only in mounts:
            if source.startswith("/"):
                suffix = "" if is_read_only else ",readwrite"
                flags += ["--host-path", f"path={source},mount={path}{suffix}"]
            elif is_read_only:
                raise GpuhopError(f"this runai cannot mount the claim {source} read-only. Leave out :ro")
            else:
                flags += ["--existing-pvc", f"claimname={source},path={path}"]
        return flags


def explain(description: Json) -> str:
    """Return why a workload waits or has failed, as far as its description says."""
    messages = [description.get("general", {}).get("phaseMessage")]
    events = [event.get("message") or "" for event in description.get("events") or [] if isinstance(event, dict)]
    if events and re.search("Back-off pulling|ImagePullBackOff|ErrImagePull", events[-1]):
        messages += [event for event in events if "Failed to pull" in event][-1:]  # It has the registry's words.
    messages += events[-1:]
    messages += [each.get("status") for each in (description.get("instances") or [])[-1:]]
    return "; ".join(dict.fromkeys(filter(None, messages)))


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 10**6)}M"


def _json(output: str) -> Json:
    """Parse the JSON object in runai's output. Upgrade notices may come before it and after it."""
    try:
        found: Json = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    except ValueError:
        raise Failed(f"runai's answer is not JSON: {output[:300]}") from None
    return found
