"""This module connects the watches of a node's tasks with their processes, and with the coordinator."""

from typing import Callable

from ...system.causes import Cause
from ...system.loop import Loop
from .. import messages
from ..messages import AgentConfig, TaskEnded
from ..watch import Callbacks, TaskWatch, Watches


class WatchedTasks:
    """This reports what the watches find, and adds their findings to each task's ending."""

    def __init__(
        self, loop: Loop, config: AgentConfig, send: Callable[[object], None], fail: Callable[[int], bool]
    ) -> None:
        """`fail` stops the task on a slot, and returns False if that was being stopped already."""
        self._config = config
        self._send = send
        self._fail = fail
        self._watches = Watches(loop)

    def begin(self, message: messages.RunTask) -> None:
        slot, task, config = message.slot, message.task, self._config

        def failed(cause: Cause, reason: str) -> None:
            if self._fail(slot):
                self._send(
                    messages.Notice(f"task {task} has failed: {reason}" if config.job.kind == "sweep" else reason)
                )

        callbacks = Callbacks(
            failed,
            lambda text: self._send(messages.Notice(f"task {task}: {text}")),
            lambda reports, value: self._send(messages.ReachedRung(slot, reports, value)),
            lambda names: self._send(messages.LacksObjective(slot, names)),
            lambda steps: self._send(messages.Progressed(slot, steps)),
        )
        attempt = int(message.env["GPUHOP_ATTEMPT"])
        self._watches.add(slot, TaskWatch(config.folder, config.settings, task, attempt, [message.log], callbacks))

    def end(self, ended: TaskEnded, done: Callable[[TaskEnded], None]) -> None:
        """Read the rest of a task's output, and pass its ending on. A fault outranks its exit code."""

        def finished(watch: TaskWatch) -> None:
            if ended.outcome == "succeeded":
                watch.say_what_it_lacks()
            outcome = "failed" if watch.cause and ended.outcome == "succeeded" else ended.outcome
            # A task that was stopped for another reason keeps that ending, unless it was a smoke stage about to pass.
            is_smoke = self._config.settings.stage == "smoke"
            cause = watch.cause if outcome == "failed" or is_smoke else None
            done(ended._replace(outcome=outcome, cause=cause, value=watch.value))

        if ended.slot in self._watches:
            self._watches.finish(ended.slot, finished)
        else:
            done(ended)
