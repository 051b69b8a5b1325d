"""These records say what has been found out about a scheduler's site."""

from typing import Mapping, NamedTuple, Optional, Sequence


class Partition(NamedTuple):
    """A partition is one of a scheduler's queues."""

    name: str
    default: bool
    time: str  # The longest that a job may ask for, in the scheduler's own format.
    gpus: Sequence[str]


class Site(NamedTuple):
    """A site is what a cluster offers this user."""

    partitions: Sequence[Partition] = ()
    accounts: Sequence[str] = ()
    settings: Mapping[str, str] = {}  # The settings of a target that suit the site.


class CpuDefaults(NamedTuple):
    """These are the ways in which a partition gives a job more CPUs than it asks for, and how many it has."""

    gives_whole_nodes: bool = False
    cpus_per_gpu: int = 0
    most_megabytes_per_cpu: int = 0
    cpus_of_a_node: int = 0  # On average, or 0 if it is not known.


class Defaults(NamedTuple):
    """This is what the site and the user's login files decide for a job that is submitted now."""

    settings: Mapping[str, str] = {}  # Those of a target that say which cluster it goes to.
    cpus: Mapping[str, CpuDefaults] = {}  # By partition. The default one is also under "".
    obstacle: Optional[str] = None  # Why a new job could not be followed, with the remedy.
    longest_times: Mapping[str, float] = {}  # By partition, like `cpus`, for those that have a limit.


class Refusal(NamedTuple):
    """This says why a scheduler would not take a job."""

    words: str
    needs_time: bool = False
    accounts: Optional[Sequence[str]] = None  # If it needs an account, those with which it is accepted.
    partitions: Optional[Sequence[str]] = None  # If the one that it names is the trouble, those that there are.
