"""These records say what `target add` has found out about a scheduler."""

from typing import Mapping, NamedTuple, Sequence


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
