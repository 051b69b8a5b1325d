"""This makes the state of a shard, for the tests of what decides its outcome."""

from gpuhop.remote.jobdir.journal import Counts
from gpuhop.remote.jobdir.result import Summary
from gpuhop.remote.jobdir.shard_state import Liveness, ShardState


def shard(own=None, **changes):
    """Return a shard of one task that has started. `own` is the state in its runner's summary, if there is one."""
    counts = Counts(total=1, succeeded=0, failed=0, running=0, pending=1)
    ended = None if own == "running" else 1.0
    summary = own and Summary(
        1, counts, 1.0, state=own, reason=None, cause=None, exit_code=int(own == "failed"), ended=ended
    )
    return ShardState("/jobs/abc", 0, 1, ["0.1"], counts, False, True, Liveness.DEAD, summary)._replace(**changes)
