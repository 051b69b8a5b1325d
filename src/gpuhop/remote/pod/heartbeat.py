"""Word between a pod and a client that has entered it."""

import contextlib
import os
import time

from ..host import server
from ..jobdir import pod_spec

_ATTENDED_SECONDS = 15.0


def attend(name: str) -> str:
    """Have every call of this session show the pod that a client is at work. Returns what the pod is doing."""
    desk = pod_spec.desk(name)
    os.makedirs(desk, exist_ok=True)

    def touch() -> None:
        with contextlib.suppress(OSError), open(f"{desk}/attended", "w"):
            pass

    server.before_each_call = touch
    touch()
    return next((phase for phase in ("ending", "running") if os.path.exists(f"{desk}/{phase}")), "waiting")


def is_attended(name: str) -> bool:
    try:
        return time.time() - os.path.getmtime(f"{pod_spec.desk(name)}/attended") < _ATTENDED_SECONDS
    except OSError:
        return False


def release(name: str) -> None:
    open(f"{pod_spec.desk(name)}/released", "w").close()


def is_released(name: str) -> bool:
    return os.path.exists(f"{pod_spec.desk(name)}/released")
