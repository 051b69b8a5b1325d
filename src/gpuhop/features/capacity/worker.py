"""This program asks one target for its capacity, in a process of its own that can be killed wherever it hangs.

It reads the target from standard input, and writes lines of JSON, of which the last counts.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator

from ... import backends
from ...model.target import Target
from ...remote.gpus import capacity
from ...remote.host import free_gpus
from ...remote.system import wire
from ...remote.system.errors import GpuhopError, explain
from ...transport import LoginFailed


def main() -> None:
    target = Target(*json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        for found in _answers(target):
            _send(found)
    except GpuhopError as error:
        _send(capacity.Capacity(error=str(error)), may_retry=not isinstance(error, LoginFailed))
    except OSError as error:
        _send(capacity.Capacity(error=explain(error)))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        _send(capacity.Capacity(error=f"its answer is not understood ({error!r}). Please report this"))
    os._exit(0)


def _answers(target: Target) -> Iterator[capacity.Capacity]:
    """Yield the capacity, and then again with the quota, so that a quota command which hangs loses nothing else."""
    backend = backends.connect(target)
    found = backend.capacity()
    yield found
    if "quota" in target.settings:
        try:
            yield found._replace(quota=backend.transport.call(free_gpus.quota, target.settings["quota"]))
        except GpuhopError as error:
            yield found._replace(notes=[*found.notes, f"the quota is unknown: {error}"])


def _send(found: capacity.Capacity, may_retry: bool = True) -> None:
    wire.write(sys.stdout.buffer, (found, may_retry))


def _end_with_parent() -> None:
    """Kill this process group once the parent closes standard input."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
