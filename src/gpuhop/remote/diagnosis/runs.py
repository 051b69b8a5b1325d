"""This module tells where a new run begins, in a log that several runs were appended to."""

import re
from typing import List

from . import line_kinds

_OPENING_LINES = 5
_NOHUP = re.compile(r"nohup: ")
_WORD = re.compile(r"[^\W\d_]{4}")
# A batch script often prints the same rules, dates and facts about the job before and after its program.
_OF_BATCH_SCRIPT = re.compile(
    r"^[|+=*#-]|\d:\d\d:\d\d|\b(?:job|slurm|node|host|nvidia|cluster|partition)", re.IGNORECASE
)


class Openings:
    """This keeps a log's first lines. A run that has crashed prints no more of them, so a repeat begins another."""

    def __init__(self) -> None:
        self._lines: List[str] = []

    def add(self, body: str) -> None:
        """Record an ordinary line of the first run, if it is among the first that say something."""
        if len(self._lines) < _OPENING_LINES and _WORD.search(body):
            is_usable = not (_OF_BATCH_SCRIPT.search(body) or line_kinds.PROGRESS.search(body))
            if is_usable and body not in self._lines:
                self._lines.append(body)

    def begins_run(self, body: str) -> bool:
        return body in self._lines or bool(_NOHUP.match(body))
