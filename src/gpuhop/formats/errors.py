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
