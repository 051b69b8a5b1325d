"""Starts a cluster, prints the path to give `attach()`, and keeps it up until SIGTERM or Ctrl-C."""

import contextlib
import signal

from . import start

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
signal.signal(signal.SIGTERM, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt), start() as cluster:
    print(cluster.json_path, flush=True)
    while True:
        signal.pause()
