"""This module asks many targets for their capacity at the same time, each in a worker process."""

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager

from ...model.log import log
from ...model.target import Target
from ...remote.gpus.capacity import Capacity
from ...remote.system import formatting, wire
from ...transport import askpass

_POLL_SECONDS = 0.5

Answers = dict[str, Capacity | None]  # By target. None until it has answered.


def poll(
    targets: Sequence[Target],
    timeout: float,
    every: float | None,
    clear_terminal: Callable[[], AbstractContextManager[object]],
) -> Generator[Answers, None, None]:
    """Yield all the answers so far, at first and after each answer. With `every`, keep asking after that pause.

    `clear_terminal` gives a context in which the terminal is clear for a prompt.
    """
    answers: Answers = dict.fromkeys(target.name for target in targets)
    due = dict.fromkeys(answers, 0.0)
    workers: dict[str, _Worker] = {}
    needs_prompts = any("host" in target.settings for target in targets) and askpass.has_terminal()
    prompts = askpass.Askpass() if needs_prompts else None
    try:
        yield answers
        while workers or min(due.values()) < math.inf:
            for target in (target for target in targets if due[target.name] <= time.monotonic()):
                # Only the first login may prompt: a later one could come when nobody is there to answer.
                variables = prompts.variables(target.name) if prompts and answers[target.name] is None else {}
                workers[target.name], due[target.name] = _Worker(target, timeout, variables), math.inf
            pause = min(max(min(due.values()) - time.monotonic(), 0), _POLL_SECONDS)
            sources: list[_Worker | socket.socket] = list(workers.values())
            if prompts:
                sources.append(prompts.listener)
            ready = select.select(sources, [], [], pause)[0]
            for name, worker in list(workers.items()):
                if worker.is_over(worker in ready):
                    answers[name], may_retry = workers.pop(name).finish()
                    due[name] = time.monotonic() + every if every and may_retry else math.inf
                    yield answers
                elif prompts and (message := worker.read_new_errors()):  # A login may be saying which URL to visit.
                    with clear_terminal():
                        log.info(f"{name}: {message}")
            if prompts and prompts.listener in ready:
                began = time.monotonic()
                with clear_terminal():
                    prompts.answer_one()
                for worker in workers.values():
                    worker.deadline += time.monotonic() - began
    finally:
        for worker in workers.values():
            worker.finish()
        if prompts:
            prompts.close()


class _Worker:
    """This is one running worker process, which asks one target. It can be passed to `select`."""

    def __init__(self, target: Target, timeout: float, variables: dict[str, str]) -> None:
        self.deadline = time.monotonic() + timeout
        self._timeout = timeout
        self._output, self._has_ended = b"", False
        self._errors, self._relayed = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**os.environ, **variables},
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(target).encode() + b"\n")

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    def is_over(self, is_readable: bool) -> bool:
        """Read the worker's output if there is any, and tell whether it has ended or run out of time."""
        if not is_readable:
            return time.monotonic() > self.deadline
        data = os.read(self.fileno(), 1 << 20)
        self._output += data
        self._has_ended = not data
        return self._has_ended

    def read_new_errors(self) -> str:
        """Return the printable text that the worker has written to stderr since the last call."""
        data = os.pread(self._errors.fileno(), 65536, self._relayed)
        self._relayed += len(data)
        return "".join(char for char in data.decode(errors="replace") if char.isprintable() or char == "\n").strip()

    def finish(self) -> tuple[Capacity, bool]:
        """End the worker, and return its answer and whether the target may be asked again."""
        with self._process, self._errors:
            if not self._has_ended:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            last_error_line = self.read_new_errors().rpartition("\n")[2]
        timeout_message = f"no answer in {formatting.duration(self._timeout)}"
        lines = self._output.split(b"\n")[:-1]
        if not lines:
            return Capacity(
                error=f"it could not be asked: {last_error_line}" if self._has_ended else timeout_message
            ), True
        found, may_retry = wire.from_line(lines[-1])
        if not self._has_ended and found.quota is None and not found.error:
            found = found._replace(notes=[*found.notes, f"the quota is unknown: {timeout_message}"])
        return found, may_retry
