import os
import signal

import pytest

from gpuhop.remote.system.commands import run_command
from harness import is_alive, until


def test_an_interrupt_ends_the_command_too(tmp_path):
    former = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    script = f"echo $$ > {tmp_path}/pid; cat; kill -USR1 {os.getpid()}; exec sleep 100"
    try:
        with pytest.raises(KeyboardInterrupt):
            run_command(["sh", "-c", script], 100)
    finally:
        signal.signal(signal.SIGUSR1, former)
    until(lambda: not is_alive((tmp_path / "pid").read_text()), 20)
