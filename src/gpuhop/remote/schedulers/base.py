"""A batch scheduler is supported by a subclass of `Scheduler` and one of `Allocation`."""

from enum import Enum
from typing import TYPE_CHECKING, Any, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from ..jobdir.result import Outcome
from ..jobdir.spec import Job, Settings
from ..system.causes import Cause
from ..system.errors import GpuhopError
from .site import Defaults, Refusal, Site

if TYPE_CHECKING:
    from ..gpus.capacity import Capacity

Config = Mapping[str, Any]  # A target's settings.

WARNING_SIGNAL = "SIGURG"  # What the scheduler sends the runner, when a batch script's --signal is due.


class Phase(Enum):
    """A phase is a job's state at the scheduler, in terms that all schedulers share."""

    QUEUED = "queued"
    RUNNING = "running"
    ENDING = "ending"  # The scheduler is cleaning up after the job's processes.
    OTHER = "other"  # It is neither queued nor over, and does not run: suspended, for example.
    ENDED = "ended"


class NativeState(NamedTuple):
    """This is what a scheduler says about one of its jobs."""

    id: str
    phase: Phase
    state: str  # The scheduler's own word for it, such as TIMEOUT.
    reason: Optional[str] = None  # Why it waits, for the user.
    cause: Optional[Cause] = None


class ScriptHeader(NamedTuple):
    """This is what every batch script must say, whatever resources it asks for."""

    name: str  # `Scheduler.query` must report the job under this name.
    folder: str  # The working folder.
    log: str  # Where standard output and error are appended.
    command: str  # The last lines, for sh. They replace the shell, so that signals reach the runner.
    elements: Sequence[int] = ()  # The indices of a native array. Each element's log has its own as a suffix.


class Allocation:
    """An allocation is the nodes that a scheduler has given to a job, as a process inside the job sees them."""

    scheduler = ""  # The `Scheduler.name`.
    id = ""  # The scheduler's id of the job. GPU locks are separate for each.
    full_id = ""  # The same, as `query` gives it. That differs for an element of an array.
    node = ""  # The scheduler's name for this node.
    node_variable = ""  # What holds that name, in a command that `step_prefix` starts.
    element: Optional[int] = None  # Its index, if the job is an element of an array.

    def nodes(self) -> List[str]:
        """Return the names of the nodes."""
        raise NotImplementedError

    def launch_prefix(self, node: str) -> List[str]:
        """Return what goes before a command to run it on a node, with its standard input and output joined to ours."""
        raise NotImplementedError

    # The rest have defaults.

    def size(self) -> int:
        """Return how many nodes a job that is started here may spread over."""
        return len(self.nodes())

    def with_step_flags(self, flags: Sequence[str]) -> "Allocation":
        """Return an allocation that adds the user's flags to each command that starts something on its nodes."""
        return self

    def is_for_launcher(self, variable: str) -> bool:
        """Tell whether a variable that the user has set for a job is read by the command of `rank_prefix` too."""
        return False

    def launch_environment(self, environ: Mapping[str, str]) -> Dict[str, str]:
        """Return the environment for a command that begins with `launch_prefix` or `rank_prefix`."""
        return dict(environ)

    def step_prefix(self, nodes: List[str]) -> Optional[List[str]]:
        """Return what goes before a command to run it once on each node, as one step, if the scheduler has steps.

        Each node must get all of our input. Their output must be merged by whole lines. If the command fails on one
        node, the step must end.
        """
        return None

    def rank_prefix(self, nodes: List[str], per_node: int) -> List[str]:
        """Return what goes before a command to run it as the ranks of `--ranks-per-gpu`."""
        raise GpuhopError(f"--ranks-per-gpu is not supported on {self.scheduler}")

    def member_variables(self, number: int, nodes: List[str]) -> Dict[str, str]:
        """Return the variables by which scripts for this scheduler learn that they are on node `number` of those."""
        return {}

    def seconds_left(self) -> Optional[float]:
        """Return the time until the scheduler ends the job, if that is known."""
        return None

    def announces_preemption_to_steps(self) -> bool:
        """Tell whether the scheduler may signal only what `launch_prefix` started, when it preempts the job."""
        return False

    def is_preempted(self) -> bool:
        return False

    def is_ending(self) -> bool:
        """Tell whether the scheduler has begun to end this run of the job, though no signal may have come yet."""
        return False

    def is_requeued(self) -> bool:
        """Tell whether the job is to run again, as when its script has asked the scheduler for that."""
        return False

    def signal_steps(self, name: str) -> None:
        """Send a signal to the tasks of the steps that a batch script has started."""

    def mail_at_end(self, recipients: str) -> bool:
        """Ask the scheduler to send its own mail when this job ends, and tell whether it will."""
        return False

    def appends_output(self) -> bool:
        """Tell whether the site has a batch script's output added to a file that exists."""
        return False

    def stop_outcome(self, log: str) -> Optional[Outcome]:
        """Return why the scheduler has signalled the job, if that is known. `log` is the job's log for this run."""
        return None

    def requeue(self) -> None:
        """Put the job back in the queue. A scheduler that can has `Can.REQUEUE` in its kind."""
        raise GpuhopError(f"{self.scheduler} cannot requeue a job")

    def cancel(self) -> None:
        """Have the scheduler record the job as cancelled."""


class Scheduler:
    """A scheduler writes batch scripts, and runs the commands of a login node."""

    name = ""  # That of its module.
    title = ""  # As messages spell it.
    submit_command = ""  # `target add` knows the scheduler by this program.
    script_suffix = "sh"
    settings_to_check = "the target's settings"  # `target check` advises this, when a request is refused.
    success_state = ""  # The `NativeState.state` of a job whose script exited with 0.
    failures: Mapping[str, Outcome] = {}  # The endings that outrank a task's exit code, by `NativeState.state`.

    def script(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> str:
        """Return the batch script of one shard. This runs on the client, and must run no command."""
        raise NotImplementedError

    def submit(self, script: str, after: Optional[str]) -> str:
        """Submit a script, to start once the job `after` has succeeded, and return its id.

        If that fails, the scheduler must cancel it.

        Raise Unconfirmed if the scheduler may have taken it, and any other GpuhopError if it certainly has not.
        """
        raise NotImplementedError

    def submit_after_all(self, script: str, after: Sequence[str]) -> str:
        """Submit a script as `submit` does, to start once all of those jobs have succeeded."""
        if len(after) > 1:
            raise GpuhopError(f"{self.title} can make a job wait for only one of its jobs, and not for {len(after)}")
        return self.submit(script, after[0] if after else None)

    def query(self) -> Dict[str, NativeState]:
        """Return this user's jobs by name, from one command. Raise GpuhopError if the scheduler does not answer.

        The elements of an array go by `paths.element_name`.
        """
        raise NotImplementedError

    def cancel(self, ids: Sequence[str]) -> None:
        """End those jobs. One that has ended already is no error."""
        raise NotImplementedError

    def allocation(self, environ: Mapping[str, str]) -> Optional[Allocation]:
        """Return the allocation that a process with this environment is in, if any."""
        raise NotImplementedError

    # The rest have defaults.

    def for_target(self, config: Config) -> "Scheduler":
        """Return a scheduler whose commands go to the cluster that a target's settings name."""
        return self

    @property
    def runner_flag(self) -> str:
        return f"--scheduler={self.name}"

    def fit(self, job: Job, settings: Settings, config: Config) -> Settings:
        """Return the settings with the number of nodes and of GPUs filled in."""
        gpus = settings.gpus
        if gpus is None:
            gpus = 0 if settings.slots else settings.gpus_per_task or 1
        return settings._replace(gpus=gpus, nodes=settings.nodes or 1)

    def request_stop(self, ids: Sequence[str]) -> None:
        """Send SIGUSR2 to the runner of each job. Without that, it sees the cancel when the file system shows it."""

    def history(self, ids: Sequence[str]) -> Dict[str, NativeState]:
        """Return, by name, how those jobs ended that `query` no longer lists."""
        return {}

    def state_in_log(self, log: str) -> Optional[str]:
        """Return the `NativeState.state` that the scheduler's own lines in a job's log show."""
        return None

    def may_requeue(self, state: str, script: str) -> bool:
        """Tell whether a job that is listed as ended in this state may yet go back into the queue."""
        return False

    def exec_command(self, job_id: str, node: Optional[str]) -> Tuple[List[str], Dict[str, str]]:
        """Return the prefix and the environment with which a login node runs a command inside a job."""
        raise GpuhopError(f"you can attach to a job on {self.title} only from the node that it runs on")

    def is_login_node(self) -> bool:
        """Tell whether this machine is set up to submit jobs, and is in none."""
        return False

    def describe_site(self) -> Site:
        """Return what `target add` shows, and the settings that it chooses."""
        return Site()

    def defaults(self) -> Defaults:
        """Return what the site decides for a new job."""
        return Defaults()

    def cpus_per_node(self, job: Job, settings: Settings, config: Config, defaults: Defaults) -> Optional[int]:
        """Return how many CPUs the job will get on each node, or None for whole nodes or an unknown number."""
        return settings.cpus or 1

    def check_request(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> Optional[Refusal]:
        """Return why the scheduler would refuse a job, if it would. Submit nothing."""
        self.query()
        return None

    def capacity(self) -> "Capacity":
        """Return the GPUs and the queue, for `gpus`."""
        from ..gpus.capacity import UNKNOWN, Capacity

        return Capacity(UNKNOWN, notes=[f"gpuhop cannot list the GPUs of {self.title}"])

    def architectures(self, config: Config) -> List[str]:
        """Return the nodes' processor types as `uname -m` prints them, or none if they are the login node's."""
        return []
