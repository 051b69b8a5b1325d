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
        self, loop: Loop, config: AgentConfig, send: Callable[[object], None], fail: Callable[[int], None]
    ) -> None:
        """`fail` stops the task on a slot."""
        self._config = config
        self._send = send
        self._fail = fail
        self._watches = Watches(loop)

    def begin(self, message: messages.RunTask) -> None:
        slot, task, config = message.slot, message.task, self._config

        def failed(cause: Cause, reason: str) -> None:
            self._send(messages.Notice(f"task {task} has failed: {reason}" if config.job.total > 1 else reason))
            self._fail(slot)

        callbacks = Callbacks(
            failed,
            lambda reports, value: self._send(messages.ReachedRung(slot, reports, value)),
            lambda names: self._send(messages.LacksObjective(slot, names)),
        )
        attempt = int(message.env["GPUHOP_ATTEMPT"])
        self._watches.add(slot, TaskWatch(config.folder, config.settings, task, attempt, [message.log], callbacks))

    def end(self, ended: TaskEnded, done: Callable[[TaskEnded], None]) -> None:
        """Read the rest of a task's output, and pass its ending on. A fault outranks its exit code."""

        def finished(watch: TaskWatch) -> None:
            if ended.outcome == "succeeded":
                watch.say_what_it_lacks()
            outcome = "failed" if watch.cause and ended.outcome == "succeeded" else ended.outcome
            done(ended._replace(outcome=outcome, cause=watch.cause, value=watch.value))

        if ended.slot in self._watches:
            self._watches.finish(ended.slot, finished)
        else:
            done(ended)
