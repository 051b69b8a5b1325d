"""These records and constants pass between a client and a pod."""

from typing import Mapping, NamedTuple, Optional, Sequence

SPEC_VARIABLE = "GPUHOP_ORDER"
RESTARTS_VARIABLE = "GPUHOP_POD_RESTARTS"
NODE_VARIABLE = "JOB_COMPLETION_INDEX"
REQUEUE_EXIT = 75  # The exit code with which a pod asks to be made again.
NO_PYTHON_EXIT = 86
GAVE_UP = "gpuhop gave up: "  # Begins the termination message of a pod that never ran its task.

# Runs its arguments with the image's Python.
FIND_PYTHON = f"""
for python in python3 python /usr/libexec/platform-python; do
  if "$python" -I -S -c 'import sys, selectors, socket; sys.exit(sys.version_info < (3, 6, 1))' 2>/dev/null; then
    exec "$python" -I -S "$@"
  fi
done
exit {NO_PYTHON_EXIT}
"""


class PodSpec(NamedTuple):
    """A pod's spec says which submission to run, where its results go, and when the pod must be gone."""

    name: str
    service: str
    folder: str  # As the pod sees it.
    submission: int
    shard: int
    capsule: Optional[str] = None  # Where the job archive arrives, unless the files are in the folder already.
    is_durable: bool = True  # Whether the folder outlives the pod.
    feeds: bool = False  # Whether to send the log stream, which mirrors the folder, to standard output.
    linger: float = 0.0  # How long to wait for a client that has files to upload or to fetch.
    deadline: Optional[float] = None  # When the money is spent.
    paid_seconds: Optional[float] = None  # The same, counted from the pod's start.
    is_paid_out: bool = True  # False where that time is the service's longest, and money is left.
    is_requeued: bool = False  # Whether the service makes the pod again when it asks.
    peers: Sequence[str] = ()  # The host names of a task that runs on several nodes.
    attempt: int = 0  # Of such a task.
    attach_by_port: bool = False  # Whether the service forwards ports, and cannot pipe input to a command.
    seconds_for_peers: Optional[float] = None  # How long to hold GPUs while the task's other pods are not placed.


class ExitManifest(NamedTuple):
    """A pod writes this last of all, to say what it leaves behind."""

    kept: Mapping[str, Sequence[int]]  # The size and the modification time of each kept file.
    has_more: bool  # Whether the job wrote other files too.
    lingers: bool  # Whether the pod now waits for a client to fetch the files.
    time: float
    is_private: bool = True  # Whether only its owner could write to the job folder.


def control_folder(name: str) -> str:
    """Return the folder, on a pod's own disk, that holds the marker files by which it and the client communicate."""
    return f"/tmp/{name}"
