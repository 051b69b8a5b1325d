"""Ask one target in a process of its own, which can be ended whatever it hangs in.

Reads the target from standard input. Writes lines of JSON, of which the last counts.
"""

import json
import os
import signal
import sys
import threading

from ...backends.capacity import ask
from ...model import capacity
from ...model.target import Target
from ...remote.system.errors import GpuhopError, explain
from ...transport import LoginFailed


def main() -> None:
    target = Target(*json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        for found in ask(target):
            _tell(found)
    except GpuhopError as error:
        _tell(capacity.Capacity(error=str(error)), may_retry=not isinstance(error, LoginFailed))
    except OSError as error:
        _tell(capacity.Capacity(error=explain(error)))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        _tell(capacity.Capacity(error=f"its answer is not understood ({error!r}). Please report this"))
    os._exit(0)


def _tell(found: capacity.Capacity, may_retry: bool = True) -> None:
    print(json.dumps([capacity.to_json(found), may_retry]), flush=True)


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
