"""A `Row` is one task of a report."""

from collections.abc import Sequence
from typing import NamedTuple

from ...remote.jobdir.journal import TaskStatus
from ...remote.system.files import Json, json_number

_LONGEST_LABEL = 160


class Row(NamedTuple):
    """A row has a task's parameters, and the last value of each of its metrics."""

    status: TaskStatus
    parameters: dict[str, str]
    command: str
    metrics: dict[str, float]
    aliases: Sequence[str] = ()  # The metrics that are only a short form of another.
    job: str = ""  # Its job's id, in a report of several.

    @property
    def has_succeeded(self) -> bool:
        return self.status.state == "succeeded"

    @property
    def label(self) -> str:
        text = describe(self.parameters) or self.command
        if len(text) > _LONGEST_LABEL:
            text = text[:_LONGEST_LABEL] + "..."
        return f"task {self.status.task}{f' of job {self.job}' if self.job else ''}, {text}"

    def to_json(self) -> Json:
        """Return the row as JSON. NaN and infinity become strings, since JSON has neither."""
        fields = {name: value for name, value in self.status._asdict().items() if name != "place"}
        return {
            **({"job": self.job} if self.job else {}),
            **fields,
            "gpus": self.status.gpus,
            "parameters": self.parameters,
            "command": self.command,
            "metrics": {name: json_number(value) for name, value in self.metrics.items()},
        }


def describe(parameters: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in parameters.items())
