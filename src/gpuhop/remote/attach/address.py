"""These records tell a client where a job's attach socket is, and tell the attach server what to serve."""

from typing import Dict, List, NamedTuple, Optional, Sequence

from ..containers.runtime_commands import Container


class AttachAddress(NamedTuple):
    """An agent stores this in the job folder. The fields are keys on disk."""

    socket: str
    host: str
    slurm_job: Optional[str]  # The id of the allocation, with any scheduler.
    slurm_node: Optional[str]  # The scheduler's name for the node.
    scheduler: Optional[str] = "slurm"  # The first release knew no other.
    port: Optional[int] = None  # On the loopback address, where a service can only forward ports.
    token: Optional[str] = None  # What a client must send first on that port.


class AttachConfig(NamedTuple):
    """The attach server reads this from its standard input."""

    folder: str
    start: str
    job_id: str
    fds: List[int]  # Those of the socket and, if there is one, the port.
    token: Optional[str]
    workdir: str
    env: Dict[str, str]
    is_in_image: bool
    task_container: Optional[Container]  # See `AgentConfig`.
    launch_prefix: Sequence[str]
