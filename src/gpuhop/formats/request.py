"""What the client asks for: a job, which never changes, and its submissions."""

from typing import List, Mapping, NamedTuple, Optional, Sequence

from .files import Json, known_fields


class Job(NamedTuple):
    id: str
    name: str
    kind: str  # "run" or "sweep"
    created: float
    total: int
    tasks: Json  # Read by `TaskList`.
    workdir: str  # Relative to the snapshot, where there is one.
    snapshot: bool = False
    task_dirs: bool = False
    shards: int = 1


class Settings(NamedTuple):
    """Resources and limits. `resume` may change them. Times are in seconds."""

    gpus: Optional[int] = None
    gpu_type: Optional[str] = None
    gpus_per_task: Optional[int] = None
    per_gpu: Optional[int] = None
    slots: Optional[int] = None
    tasks_per_node: Optional[int] = None  # TACC's LAUNCHER_PPN: spread over the GPUs, if there are any.
    share: bool = False
    mps: bool = False
    bind: bool = True
    time: Optional[float] = None
    task_time: Optional[float] = None
    grace: float = 10.0
    retries: int = 0
    setup: Sequence[str] = ()
    env: Mapping[str, str] = {}
    secrets: Sequence[str] = ()  # Names only.


class Submission(NamedTuple):
    number: int
    settings: Settings
    only: Optional[List[int]] = None  # Left out: every task that has not succeeded.

    def to_json(self) -> Json:
        return dict(self._asdict(), settings=self.settings._asdict())


def parse_submission(document: Json) -> Submission:
    return known_fields(Submission, dict(document, settings=known_fields(Settings, document["settings"])))
