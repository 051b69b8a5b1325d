"""Parse the command line, and print."""

import gc
import os
import sys


def main() -> None:
    if sys.platform == "win32":
        sys.exit("gpuhop does not run on native Windows. Run `wsl --install`, then install gpuhop inside WSL.")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # It was closed, and the next socket would take its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))
    gc.set_threshold(100_000)  # Collecting during imports and at exit is a sixth of a short command's time.
    from ..formats.errors import GpuhopError, explain
    from .group import gpuhop
    from .output import say

    try:
        gpuhop(prog_name="gpuhop")
    except GpuhopError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"error: {explain(error)}")
        os._exit(2)  # Without flushing: the stream may be what failed.
    finally:
        gc.freeze()
