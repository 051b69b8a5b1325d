"""`why` asks a running job what it is doing through a file, which reaches every kind of node."""

import contextlib
import os
import time
from typing import Any, List, NamedTuple, Optional, Sequence

from ..system import files, wire
from ..system.backoff import wait_until
from . import paths, starts

_TIMEOUT_SECONDS = 15.0


class NodeInspection(NamedTuple):
    """This is what the GPUs and the Python processes of one node are doing. The fields are keys on disk."""

    node: str
    gpus: Sequence[Sequence[Any]]  # For each: its label, how busy it is in percent, and its megabytes in use.
    stacks: Optional[Sequence[str]]  # None where there is no py-spy.


class Inspection(NamedTuple):
    """An inspection is what a running job has answered to `why`."""

    quiet_seconds: Optional[float]  # How long ago a log was last written.
    nodes: List[NodeInspection]


@wire.endpoint
def request(folder: str, submission: int, names: List[str], logs: List[str]) -> Inspection:
    """Ask the runners of those starts what they see, and wait for their answers."""
    written = [os.path.getmtime(f"{folder}/{log}") for log in logs if os.path.exists(f"{folder}/{log}")]
    quiet = max(time.time() - max(written), 0.0) if written else None
    token = os.urandom(8).hex()
    files.write_atomically(f"{folder}/{paths.inspection_request(submission)}", token.encode(), sync=False)

    def answers() -> List[files.Json]:
        found = (starts.read_optional(f"{folder}/{paths.inspection(name)}") or {} for name in names)
        return [each for each in found if each.get("token") == token]

    def have_all_answered() -> bool:
        return len(answers()) + sum(starts.has_ended(folder, name) for name in names) >= len(names)

    wait_until(have_all_answered, _TIMEOUT_SECONDS, 0.1)
    nodes = [files.known_fields(NodeInspection, node) for each in answers() for node in each["nodes"]]
    return Inspection(quiet, nodes)


def answer(folder: str, start: str, token: str, nodes: List[NodeInspection]) -> None:
    """Write a runner's answer to the request with that token. A failed write is ignored."""
    document = {"token": token, "time": time.time(), "nodes": [node._asdict() for node in nodes]}
    with contextlib.suppress(OSError):
        files.write_atomically(f"{folder}/{paths.inspection(start)}", files.pack(document))
