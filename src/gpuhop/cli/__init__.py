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
    import click

    from ..formats.errors import GpuhopError, explain
    from .group import gpuhop
    from .output import say

    try:
        sys.exit(gpuhop(prog_name="gpuhop", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        say(f"error: {error.format_message()}\nFor help: {error.ctx.command_path if error.ctx else 'gpuhop'} --help")
        sys.exit(2)
    except click.Abort:  # Ctrl-C at a question.
        sys.exit(130)
    except GpuhopError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"error: {explain(error)}")
        os._exit(2)  # Without flushing: the stream may be what failed.
    finally:
        gc.freeze()
