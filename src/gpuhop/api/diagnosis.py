"""A `Diagnosis` is what `Job.why` returns."""

import dataclasses

from ..remote.system.files import Json
from ..ui.diagnosis import describe


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """A `Diagnosis` names the first cause of a failure, as `gpuhop why` does. It prints as that command's output.

    `cause` is a code such as "cuda-oom", or "none", and `evidence` has lines of the log. For a sweep, `tasks` are those
    that failed in this way, and `groups` has a `Diagnosis` for each cause, the most common first.
    """

    cause: str
    summary: str
    fix: str
    evidence: list[str]
    tasks: list[int]
    groups: list["Diagnosis"]
    _text: str

    def __repr__(self) -> str:
        return self._text

    @classmethod
    def _of(cls, found: Json) -> "Diagnosis":
        groups = [cls._of(group) for group in found.get("groups", [])]
        tasks = groups[0].tasks if groups else found.get("tasks", [])
        evidence = [line["text"] for line in found["evidence"]]
        return cls(found["cause"], found["summary"], found["fix"], evidence, tasks, groups, "\n".join(describe(found)))
