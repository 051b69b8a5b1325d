"""Heartbeat files in a pod's control folder tell the pod whether a client is still connected."""

import contextlib
import os
import time
from typing import Optional

from ..jobdir.pod_spec import control_folder
from ..system import wire

_LIFE_SECONDS = 15.0

_heartbeat_file: Optional[str] = None  # Set once this process serves a client inside a pod.


@wire.endpoint
def beat(name: str) -> str:
    """Have this and every later call of the connection count as a heartbeat.

    Return what the pod is doing: waiting, running or ending.
    """
    global _heartbeat_file
    folder = control_folder(name)
    os.makedirs(folder, exist_ok=True)
    _heartbeat_file = f"{folder}/attended"
    renew()
    for phase in ("ending", "running"):
        if os.path.exists(f"{folder}/{phase}"):
            return phase
    return "waiting"


def renew() -> None:
    """Touch the heartbeat file, if this process is in a pod."""
    if _heartbeat_file:
        with contextlib.suppress(OSError), open(_heartbeat_file, "w"):
            pass


def has_client(name: str) -> bool:
    """Tell whether a client has renewed the heartbeat recently."""
    try:
        return time.time() - os.path.getmtime(f"{control_folder(name)}/attended") < _LIFE_SECONDS
    except OSError:
        return False


@wire.endpoint
def release(name: str) -> None:
    """Tell the pod that its files have been collected, so that it need not wait any longer."""
    open(f"{control_folder(name)}/released", "w").close()


def is_released(name: str) -> bool:
    return os.path.exists(f"{control_folder(name)}/released")
