"""A start writes these for `env` and `why`: its environment, the findings of checks, and inspections while it runs."""

import contextlib
import os
from typing import Dict, Iterable, List, Optional

from ...checks import findings
from ...checks.findings import Finding
from ...jobdir import inspection, paths
from ...jobdir.inspection import NodeInspection
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...system import files
from ...system.causes import Cause
from ...system.errors import JobError
from ...system.files import Json
from .. import messages
from .agent_handle import AgentHandle
from .recorder import Recorder

_MAX_FINDINGS = 50


def record_findings(recorder: Recorder, found: Iterable[Finding], allowed: Iterable[str]) -> None:
    """Record the findings that are not allowed, and raise if one of them stops the job."""
    allowed = set(allowed)
    reported = sorted((each for each in found if each.code not in allowed), key=lambda each: each.severity)
    for finding in reported[:_MAX_FINDINGS]:
        recorder.record({"event": "finding", **finding._asdict()})
    if findings.errors(reported):
        raise JobError(findings.refusal(findings.errors(reported)), Cause.CHECK_FAILED)


def check_data(recorder: Recorder, job: Job, settings: Settings) -> None:
    """Raise if a path of --data is missing, or has a fault that stops the job."""
    for path in job.inputs:
        if not os.path.exists(path):
            raise JobError(f"--data: {path} does not exist. Fill it with --prepare", Cause.MISSING_DATA)
    if settings.check and settings.checks_data:
        from ...checks import data

        record_findings(recorder, data.check(job.inputs), settings.allow)


def write_environment(start: Start, document: Json) -> None:
    with contextlib.suppress(OSError):
        files.write_atomically(f"{start.folder}/{paths.environment(start.name)}", files.pack(document), sync=False)


class Inspections:
    """This answers a client's requests to inspect the running job.

    The client asks by writing a file, which reaches every kind of node.
    """

    def __init__(self, start: Start, nodes: List[AgentHandle]) -> None:
        self._start = start
        self._agents = nodes
        self._token: Optional[bytes] = None
        self._answers: Dict[int, NodeInspection] = {}

    def poll(self) -> None:
        """Ask every agent for an inspection, if there is a new request."""
        path = f"{self._start.folder}/{paths.inspection_request(self._start.submission)}"
        with contextlib.suppress(OSError):
            token = files.read_bytes(path) if os.path.exists(path) else None
            if token != self._token and self._active_nodes():
                self._token, self._answers = token, {}
                if token:
                    for node in self._active_nodes():
                        node.send(messages.Inspect())

    def answered(self, node: AgentHandle, answer: NodeInspection) -> None:
        """Take one agent's answer, and write them all once every agent has answered."""
        self._answers[node.number] = answer
        if self._token and len(self._answers) >= len(self._active_nodes()):
            inspection.answer(self._start.folder, self._start.name, self._token.decode(), list(self._answers.values()))

    def _active_nodes(self) -> List[AgentHandle]:
        """Return the agents that have slots and are still running."""
        return [node for node in self._agents if node.capacity and not node.is_closed]
