"""A dependency is a job that `--after` names. Its folder lies beside that of the job that waits for it."""

import os
from typing import List, NamedTuple, Optional, Sequence

from ..system import files, formatting
from ..system.causes import Cause
from . import paths
from .result import Outcome
from .spec import Submission


class Dependency(NamedTuple):
    """This is a job that had not succeeded yet when a submission was made."""

    id: str
    name: str
    submission: int  # Its newest at that time.

    def folder(self, beside: str) -> str:
        return f"{os.path.dirname(beside)}/{self.id}"

    def __str__(self) -> str:
        return f"job {self.id} ({self.name})"


def of(submission: Submission) -> List[Dependency]:
    return [files.known_fields(Dependency, each) for each in submission.dependencies]


def waiting_reason(awaited: Sequence[Dependency]) -> str:
    return f"waiting for {' and '.join(map(str, awaited))} to succeed"


def failure_reason(dependency: Dependency, ending: Optional[Outcome]) -> str:
    """Return why a job never started. With None, all that is known is that the dependency did not succeed."""
    if ending and ending.cause is Cause.DEPENDENCY_FAILED:
        return f"it waited for {dependency}, which was cancelled: {ending.reason}"
    verb = formatting.ENDINGS.get(ending.state, ending.state) if ending else "did not succeed"
    return f"it waited for {dependency}, which {verb}"


def block(folder: str, number: int, reason: str) -> None:
    """Record that a submission will never start. The dependency may be resumed or removed before anyone looks."""
    files.write_atomically(f"{folder}/{paths.blocked(number)}", files.pack({"reason": reason}), sync=False)
