"""Word between a pod and a client that has entered it."""

import contextlib
import os
import time

from ..host import server
from ..jobdir import pod_spec

_LIFE_SECONDS = 15.0


def beat(name: str) -> str:
    """Have every call of this session show the pod that a client is at work. Returns what the pod is doing."""
    control_folder = pod_spec.control_folder(name)
    os.makedirs(control_folder, exist_ok=True)

    def touch() -> None:
        with contextlib.suppress(OSError), open(f"{control_folder}/attended", "w"):
            pass

    server.before_each_call = touch
    touch()
    return next((phase for phase in ("ending", "running") if os.path.exists(f"{control_folder}/{phase}")), "waiting")


def has_client(name: str) -> bool:
    try:
        return time.time() - os.path.getmtime(f"{pod_spec.control_folder(name)}/attended") < _LIFE_SECONDS
    except OSError:
        return False


def release(name: str) -> None:
    open(f"{pod_spec.control_folder(name)}/released", "w").close()


def is_released(name: str) -> bool:
    return os.path.exists(f"{pod_spec.control_folder(name)}/released")
