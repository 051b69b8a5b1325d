"""Modal's gRPC API on loopback, for the real SDK to drive, with Sandboxes that really run. Needs root.

It follows the SDK's source and Modal's documentation, and has not been compared with the live service.
"""

import contextlib

from . import blobs, server
from .service import Modal

__all__ = ["Modal", "start"]


@contextlib.contextmanager
def start(folder):
    with (
        blobs.running() as store,
        contextlib.closing(Modal(folder / "modal", store)) as service,
        server.running(service),
    ):
        yield service
