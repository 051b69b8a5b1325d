"""Starts a cluster for trials by hand, and keeps it up until SIGTERM or Ctrl-C."""

import contextlib
import os
import signal

from .sharing import VARIABLE, shared

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
signal.signal(signal.SIGTERM, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt), shared() as kube:
    print(f"export PATH={kube.bin}:$PATH  # for kubectl")
    print(f"export {VARIABLE}={kube.root}  # for pytest")
    print(f"# images: {kube.image} {kube.image_without_python}")
    print(f"# for hostPath mounts: {kube.shared}")
    print(f"# to stop: Ctrl-C, or kill {os.getpid()}", flush=True)
    while True:
        signal.pause()
