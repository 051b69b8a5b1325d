"""The entry point of `runner.pyz`.

runner.pyz FOLDER SUBMISSION SHARD [--detach] [--former-is-dead] [--slurm | --pod]
runner.pyz agent | door | knock SOCKET | ssh-session FILE
"""

import importlib
import os
import signal
import sys
from typing import List, Optional

from .jobdir import paths, starts
from .jobdir.spec import Job, parse_submission
from .runner.agent.agent import Agent
from .runner.coordinator.agent_handle import HEARTBEAT_SECONDS
from .runner.coordinator.coordinator import Coordinator
from .schedulers.base import Batch
from .system import files
from .system.errors import GpuhopError, explain
from .system.files import Json
from .system.link import Link
from .system.loop import Loop

_ANSWER_SECONDS = 3.0
_HELPERS = {
    "door": (".attach.server", "main"),
    "knock": (".attach.local_socket", "relay_lines"),
    "ssh-session": (".attach.sshd", "session"),
}


def main() -> None:
    if sys.argv[1:] == ["agent"]:
        _PipedAgent().serve()
        return
    if sys.argv[1] in _HELPERS:
        module, function = _HELPERS[sys.argv[1]]
        getattr(importlib.import_module(module, __package__), function)(*sys.argv[2:])
        return
    folder, number, shard, *flags = sys.argv[1:]
    if "--detach" in flags:
        if os.fork():
            os._exit(0)
        os.setsid()
    try:
        sys.exit(_coordinate(folder, int(number), int(shard), flags))
    except GpuhopError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(explain(error, folder))


def _coordinate(folder: str, number: int, shard: int, flags: List[str]) -> int:
    job = files.known_fields(Job, files.read_json(f"{folder}/{paths.JOB}"))
    submission = parse_submission(files.read_json(f"{folder}/{paths.submission(number)}"))
    batch: Optional[Batch] = None
    if "--pod" in flags:
        from .pod import allocation

        order = allocation.take_spec()
        submission = submission._replace(settings=allocation.fit(order, job, submission.settings))
        start = allocation.claim(order)
        batch = allocation.PodBatch(start, submission.settings, order)
    elif "--slurm" in flags:
        from .schedulers.slurm.batch import SlurmBatch

        # Slurm starts a job again only once it has ended, and the client resumes one only after that.
        start = starts.claim(folder, shard, number, former_is_dead=True)
        batch = SlurmBatch(start, submission.settings)
    else:
        start = starts.claim(folder, shard, number, former_is_dead="--former-is-dead" in flags)
    # Whoever started us reads errors from our output, until it is closed to say that the job has settled.
    starter = [os.dup(1)]
    log = os.open(f"{folder}/{paths.runner_log(start.name)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def settled() -> None:
        while starter:
            os.close(starter.pop())

    result = Coordinator(Loop(), start, job, submission, batch).run(settled)
    return batch.leave(result) if batch else 0


class _PipedAgent:
    """An agent in a process of its own. It ends its tasks when its pipe closes."""

    def __init__(self) -> None:
        self._loop = Loop()
        self._agent: Optional[Agent] = None
        self._may_exit = False
        # Copies that no task inherits.
        self._link = Link(self._loop, os.dup(0), os.dup(1), self._receive, self._close)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.on_signal(number, self._signalled)

    def serve(self) -> None:
        self._send_heartbeat()
        while not self._may_exit:
            self._loop.turn()

    def _send_heartbeat(self) -> None:
        self._link.send({"is": "alive"})
        self._loop.after(HEARTBEAT_SECONDS, self._send_heartbeat)

    def _receive(self, message: Json) -> None:
        if message.get("do") == "exit":
            self._exit()
        elif self._agent:
            self._agent.receive(message)
        else:
            self._agent = Agent(self._loop, self._send, message)

    def _send(self, message: Json) -> None:
        self._link.send(message)
        if message["is"] == "closed":
            # Until the coordinator answers: a container runtime can drop what is printed just before an exit.
            self._loop.after(_ANSWER_SECONDS if self._link.is_open else 0, self._exit)

    def _signalled(self) -> None:
        """Within a grace time Slurm signals only the steps, so this is how the coordinator learns of it."""
        self._link.send({"is": "signalled"})
        self._close(was_signalled=True)

    def _close(self, was_signalled: bool = False) -> None:
        if self._agent:
            self._agent.receive({"do": "close", "early": True, "signalled": was_signalled})
        else:
            self._exit()

    def _exit(self) -> None:
        self._may_exit = True
