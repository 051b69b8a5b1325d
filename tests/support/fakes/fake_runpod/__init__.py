"""RunPod's REST v2 on loopback, with pods that really run. Needs root.

It follows RunPod's OpenAPI file and documentation, and has not been compared with the live service.
"""

import contextlib

from .server import Server
from .service import RunPod

__all__ = ["RunPod", "start"]


@contextlib.contextmanager
def start(folder):
    service = RunPod(folder / "runpod")
    with contextlib.closing(service), Server(service).running():
        yield service
