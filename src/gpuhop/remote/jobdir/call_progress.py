"""These classes hold what the journals say of a job's calls."""

from array import array
from typing import Dict, List, NamedTuple, Optional, Sequence, Union


class Location(NamedTuple):
    """A location says which bytes of which file in the job folder are a call's result."""

    name: str
    offset: int
    size: int


class CallProgress:
    """This knows how far the runner has read `calls.bin`, and where each result is, in 20 bytes a call."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.client_is_gone = False
        self._names: List[str] = []
        self._name_numbers: Dict[str, int] = {}
        self._files = array("I")
        self._offsets = array("Q")
        self._sizes = array("Q")

    def set_result(self, task: int, location: Optional[Sequence[Union[str, int]]]) -> None:
        """Record where the result of a task's last attempt is, or that it has none."""
        if location is None:
            if task < len(self._sizes):
                self._sizes[task] = 0
            return
        name, offset, size = str(location[0]), int(location[1]), int(location[2])
        if name not in self._name_numbers:
            self._name_numbers[name] = len(self._names)
            self._names.append(name)
        for column, value in ((self._files, self._name_numbers[name]), (self._offsets, offset), (self._sizes, size)):
            column.extend([0] * (task + 1 - len(column)))
            column[task] = value

    def result(self, task: int) -> Optional[Location]:
        if task >= len(self._sizes) or not self._sizes[task]:
            return None
        return Location(self._names[self._files[task]], self._offsets[task], self._sizes[task])
