"""This module defines the errors whose text is meant for the user, and words other errors likewise."""

import errno
from typing import Optional, Union

from .causes import Cause

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)


class GpuhopError(Exception):
    """This error says what failed, where, and what to type next. The command shows it without a traceback.

    gpuhop's other errors derive from it.
    """


class JobError(GpuhopError):
    """This error ends a job, and gives the `Cause` that is stored with its result."""

    def __init__(self, message: str, cause: Optional[Cause] = None) -> None:
        super().__init__(message)
        self.cause = cause


class Unconfirmed(GpuhopError):
    """A scheduler or a service was asked to take a job, and it is unknown whether it did."""


def as_job_error(error: Union[GpuhopError, OSError], where: str = "") -> JobError:
    """Return the error with its sentence and, where one is known, its cause."""
    if isinstance(error, JobError):
        return error
    if isinstance(error, OSError):
        return JobError(explain(error, where), Cause.DISK_FULL if error.errno in OUT_OF_SPACE else None)
    return JobError(str(error))


def explain(error: OSError, where: str = "") -> str:
    """Return an operating-system error as a sentence. `where` is the path to name if the error has none."""
    place = error.filename or where
    text = f"{place}: {error.strerror or error}" if place else str(error.strerror or error)
    if error.errno in OUT_OF_SPACE:
        return f"the disk is full ({text}). Free some space, for example with `gpuhop rm --older-than 7d`"
    return text


def explain_any(error: Exception) -> str:
    """Return any error as a sentence. An unexpected one is named with its place in the code."""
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
