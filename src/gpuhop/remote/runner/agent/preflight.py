"""After setup, a node records the job's environment, and checks it before the first task."""

import contextlib
from typing import Callable, List, Optional

from ...checks import entry_points, environment, findings
from ...checks.entry_points import Entry
from ...checks.findings import Finding
from ...gpus.pool import Gpu
from ...jobdir.spec import Settings
from ...system.capture import Capture
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from .. import messages
from . import environment_probe

_TIMEOUT_SECONDS = 120.0  # It may import PyTorch from a slow disk.
_AFTER_THE_TASKS_SECONDS = 10.0


class Preflight:
    """This runs the preflight checks and the environment probe, and calls `passed` when tasks may start."""

    def __init__(
        self, loop: Loop, settings: Settings, send: Callable[[object], None], passed: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._settings = settings
        self._send = send
        self._passed: Optional[Callable[[], None]] = passed
        self._on_finished: Callable[[], None] = lambda: None
        self._probe: Optional[Capture] = None

    def start(self, launch: Launch, gpus: List[Gpu], folder: str) -> None:
        """Run the checks, and start the probe.

        `launch` has the variables and the folder of a task. Tasks wait only if there is a script to check.
        """
        settings = self._settings
        self._gpus = gpus
        # A prepare stage may be what makes the script, or installs what it needs.
        may_change = settings.stage == "prepare" and any(
            word in (settings.prepare or "") for word in ("install", "sync", "make", "build", "clone")
        )
        known = [Entry(*entry) for entry in settings.entries] if settings.check and not may_change else []
        found = environment.free_space(folder) if settings.check else []
        if settings.stage != "prepare":
            for entry in known:
                found += findings.errors(entry_points.check(entry, launch.cwd, parses=False))
        if not self._report(found):
            return
        argv = environment_probe.command(
            known, launch.env, launch.cwd, settings.secrets, [gpu.card.uuid for gpu in gpus if gpu.card]
        )
        if argv:
            with contextlib.suppress(OSError):
                self._probe = Capture(self._loop, Spawner(), launch._replace(argv=argv), self._exited, with_errors=True)
                self._loop.after(_TIMEOUT_SECONDS, self._probe.kill)
        if not (self._probe and any(entry.python for entry in known)):
            self._pass()

    def finish(self, is_early: bool, done: Callable[[], None]) -> None:
        """Call `done` once the probe has ended.

        It is killed at once if `is_early`, and otherwise after a short wait.
        """
        self._passed, self._on_finished = None, done
        if self._probe:
            self._loop.after(0 if is_early else _AFTER_THE_TASKS_SECONDS, self._probe.kill)
        else:
            done()

    def _exited(self, code: int, output: bytes) -> None:
        """Report what the probe found. A probe that fails finds nothing."""
        self._probe = None
        report, settings, found = environment_probe.parse(output), self._settings, []
        if report:
            self._send(messages.EnvironmentProbed(report))
            wants_gpus = bool(self._gpus) or settings.is_for_gpus
            if self._passed:
                found = environment_probe.check_report(report, wants_gpus, bool(settings.budget), bool(settings.gpus))
        if self._report(found):
            self._pass()
        self._on_finished()

    def _report(self, found: List[Finding]) -> bool:
        """Send the findings to the coordinator, and tell whether the job may go on."""
        if found:
            self._send(messages.Checked(found))
        return not findings.errors(found, self._settings.allow)

    def _pass(self) -> None:
        passed, self._passed = self._passed, None
        if passed:
            passed()
