"""The error whose text is meant for the user."""

import errno

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)


class GpuhopError(Exception):
    """Says what failed, where, and what to type next. Shown without a traceback."""


def explain(error: OSError, where: str = "") -> str:
    """An operating-system error as a sentence."""
    place = error.filename or where
    text = f"{place}: {error.strerror or error}" if place else str(error.strerror or error)
    if error.errno in OUT_OF_SPACE:
        return f"the disk is full ({text}). Free some space, for example with `gpuhop rm --older-than 7d`"
    return text


def explain_any(error: Exception) -> str:
    """Any error as a sentence. One that nobody foresaw is named with its place in the code."""
    if isinstance(error, GpuhopError):
        return str(error)
    if isinstance(error, OSError):
        return explain(error)
    if isinstance(error, MemoryError):
        return "gpuhop ran out of memory. An input may be far larger than it seems"
    if isinstance(error, RecursionError):
        return "an input is nested too deeply"
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    ours = [
        f"{frame.filename.rpartition('gpuhop/')[2]}:{frame.lineno}" for frame in frames if "gpuhop/" in frame.filename
    ]
    return f"gpuhop has a bug, or a file of its own is damaged. Please report this: {error!r} at {', '.join(ours[-3:])}"
