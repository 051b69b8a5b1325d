"""A coordinator and its agents share no state, and exchange only these messages.

Both always come from one `runner.pyz`, so the messages may change freely between releases.
"""

from typing import TYPE_CHECKING, Dict, List, Mapping, NamedTuple, Optional, Sequence, Union

from ..checks.findings import Finding
from ..containers.runtime_commands import Container
from ..gpus.pool import Pool
from ..jobdir.call_progress import Location
from ..jobdir.calls import CallSettings
from ..jobdir.inspection import NodeInspection
from ..jobdir.packing import Limit
from ..jobdir.spec import Job, Settings
from ..system.causes import Cause
from ..system.errors import GpuhopError, as_job_error
from ..system.files import Json

if TYPE_CHECKING:
    from ..metrics.steps import Steps
    from ..packing.readings import NodeReading

HEARTBEAT_SECONDS = 2.0

# From the coordinator to an agent.


class AgentConfig(NamedTuple):
    """This is the first message. It gives the agent its job and its node."""

    folder: str
    start: str
    tasks: int  # How many the start has to run.
    job: Job  # Without its tasks.
    settings: Settings
    env: Dict[str, str]
    pool: Optional[Pool]  # The host's GPUs, for an agent in a container.
    scheduler: Optional[str]  # That of the allocation, if the job is in one.
    allocation_id: str
    attach_by_port: bool
    calls: Optional[CallSettings] = None
    node: int = 0
    node_name: str = ""
    task_container: Optional[Container] = None  # In an image with no Python, each task gets a container of its own.
    launch_prefix: Sequence[str] = ()  # What starts such a container, where the scheduler must.


class RunTask(NamedTuple):
    """This tells the agent to start a command on a slot."""

    slot: int
    task: int
    argv: List[str]
    env: Dict[str, str]
    log: str
    cores: Optional[int] = None
    parameters: Mapping[str, str] = {}  # Those that -e values name.
    is_watched: bool = False  # Whether the agent is to read what it prints.
    wandb_config: Optional[Json] = None
    call: int = 0  # Where its record is in `calls.bin`, if it is a call.


class PrepareRanks(NamedTuple):
    """This tells the agent to write each rank's variables and cores for the shim that `srun` will start."""

    argv: List[str]
    env: Dict[str, str]
    attempt: int
    size: int  # The number of ranks on all nodes.


class StopTask(NamedTuple):
    """This tells the agent to stop the task on a slot.

    With `code`, the task has only held the slot for a shell, and takes that shell's exit code.
    """

    slot: int
    code: Optional[int] = None


class MoreTasks(NamedTuple):
    """This tells the agent how many tasks are left now that some were added, so that it opens slots for them."""

    tasks: int


class Propose(NamedTuple):
    """This asks the agent for the sampler's answer to a request."""

    request: Json


class SignalScript(NamedTuple):
    """This tells the agent to pass a signal on to the batch script. None stands for that of its --signal."""

    name: Optional[str]


class Inspect(NamedTuple):
    """This asks the agent what its GPUs and its Python processes are doing."""


class ReleaseDevices(NamedTuple):
    """This tells the agent to release these idle devices, and to acquire no more."""

    devices: List[int]


class DismissWorkers(NamedTuple):
    """This tells the agent to have the idle workers on these slots exit, so that their memory comes free."""

    slots: List[int]


class Close(NamedTuple):
    """This tells the agent to stop all that runs, and to clean up."""

    is_early: bool  # Whether tasks are left.
    was_signalled: bool  # Whether a scheduler has sent TERM.
    signal: Optional[str] = None  # What tasks get first. By default that is TERM, or after a signal --save-signal.


class Exit(NamedTuple):
    """The coordinator has received `Closed`, so the agent's process may end."""


# From an agent to the coordinator.


class Waiting(NamedTuple):
    """The agent has no GPUs yet."""

    reason: str


class Granted(NamedTuple):
    """The agent has its GPUs, and goes on to --setup."""

    slots: int
    slot_is_core: bool
    keeps_workers: bool  # Whether a slot's process makes many calls.


class SlotInfo(NamedTuple):
    """This describes one slot, and the device that it belongs to."""

    slot: int
    device: int
    label: str
    has_gpu: bool
    model: str  # That of its GPUs.
    cores: int  # How many it is bound to.


class SlotsReady(NamedTuple):
    """These slots can take tasks."""

    slots: List[SlotInfo]
    port: int  # A free one, for a task that runs on several nodes.


class EnvironmentProbed(NamedTuple):
    """This is what `payloads/probe.py` saw in the job's own Python, to be stored as it is."""

    document: Json


class Checked(NamedTuple):
    """The preflight checks on the node have these findings."""

    findings: List[Finding]


class Inspected(NamedTuple):
    """This is the answer to `Inspect`."""

    inspection: NodeInspection


class GpuSample(NamedTuple):
    """This is one GPU's use. None stands for a value that the driver does not report."""

    label: str
    percent: Optional[int]
    megabytes: Optional[int]
    capacity: Optional[int]
    tasks: int


class UsageSample(NamedTuple):
    """This is the use of a node's GPUs, for `usage.jsonl`, --smoke and --idle-stop."""

    gpus: List[GpuSample]
    is_busy: Optional[bool]  # None where the driver does not report it.
    is_held: bool  # Whether a program has a GPU open.
    seconds: float  # Since the last sample.


class ShellEnded(NamedTuple):
    """The shell that started the job has ended."""

    code: int


class Alive(NamedTuple):
    """This is a heartbeat. Without it, the node is given up."""


class Signalled(NamedTuple):
    """The scheduler has signalled the agent."""


class RanksReady(NamedTuple):
    """This is the answer to `PrepareRanks`."""

    variables: Dict[str, str]  # Those that the user has set and the launcher reads, such as the choice of MPI plugin.


class TaskEnded(NamedTuple):
    """A task's whole process group is gone."""

    slot: int
    outcome: str  # A state of a task, or "requeued" for a batch script that has asked to run again.
    code: Optional[int]
    seconds: float
    cause: Optional[Cause] = None  # Why its watch has failed it.
    value: Optional[float] = None  # The last one of the objective.
    result: Optional[Location] = None  # That of a call.
    limit: Optional[Limit] = None  # These two are for --per-gpu auto.
    has_idle_worker: bool = False


class Progressed(NamedTuple):
    """The task on a slot has just taken more steps."""

    slot: int
    steps: "Steps"


class UsageRead(NamedTuple):
    """This is what the node's tasks use, for --per-gpu auto. None says that no more readings will come."""

    reading: Optional["NodeReading"]


class WorkersGone(NamedTuple):
    """This is the answer to `DismissWorkers`."""

    slots: List[int]


class ReachedRung(NamedTuple):
    """The task on a slot has reported the objective as often as a rung asks."""

    slot: int
    reports: int
    value: float


class LacksObjective(NamedTuple):
    """The task on a slot has reported these metrics, and not the objective."""

    slot: int
    names: List[str]


class Proposed(NamedTuple):
    """This is the answer to `Propose`."""

    answer: Json


class Notice(NamedTuple):
    """This text is for the user."""

    text: str


class Failed(NamedTuple):
    """A fault on the node ends the job."""

    reason: str
    cause: Optional[Cause] = None


class Closed(NamedTuple):
    """The agent has ended. The coordinator makes this itself for one that has died, or has been given up."""

    code: int = 0
    reason: Optional[str] = None  # Why it was given up.


def failed(error: Union[GpuhopError, OSError], where: str = "") -> Failed:
    """Return the `Failed` message for an error. `where` is the path to name if an OSError has none."""
    found = as_job_error(error, where)
    return Failed(str(found), found.cause)
