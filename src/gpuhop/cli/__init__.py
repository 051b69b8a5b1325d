"""This package parses the command line, handles Ctrl-C and chooses the exit code."""

import gc
import os
import sys


def main() -> None:
    """Run the `gpuhop` command, and exit."""
    try:
        _main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        import signal

        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would print a traceback from its exit handlers.
        gc.freeze()


def _main() -> None:
    if sys.platform == "win32":
        sys.exit("gpuhop does not run on native Windows. Run `wsl --install`, then install gpuhop inside WSL.")
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # It was closed, and the next socket would take its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))
    gc.set_threshold(100_000)  # Collecting during imports and at exit is a sixth of a short command's time.
    try:
        from .group import gpuhop

        sys.exit(gpuhop(prog_name="gpuhop", standalone_mode=False))
    except Exception as error:
        _exit_after(error)


def _exit_after(error: Exception) -> None:
    """Print an error without a traceback and exit with 2, or exit with 130 if it stands for a Ctrl-C."""
    # Python 3.11 wraps a Ctrl-C that comes while a class is being defined.
    if isinstance(error.__cause__, KeyboardInterrupt):
        sys.exit(130)
    import click

    from ..remote.system.errors import explain_any
    from ..ui.output import say

    if isinstance(error, click.Abort):  # Ctrl-C at a question.
        sys.exit(130)
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
    elif isinstance(error, click.UsageError):
        say(f"error: {error.format_message()}\nFor help: {error.ctx.command_path if error.ctx else 'gpuhop'} --help")
    else:
        say(f"error: {explain_any(error)}")
    if isinstance(error, OSError):
        os._exit(2)  # Without flushing: the stream may be what failed.
    sys.exit(2)
