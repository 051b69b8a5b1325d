"""This module stops what is left on a node once its tasks have ended."""

import signal
from typing import Callable, Set

from ...stopping import shutdown
from ...system import processes
from ...system.loop import Loop
from ..orphans import START_VARIABLE
from .node_ranks import NodeRanks


def stop(
    loop: Loop,
    owner: str,
    ranks: NodeRanks,
    number: signal.Signals,
    grace: float,
    terminated: Set[int],
    done: Callable[[], None],
) -> None:
    """Stop ranks, a setup that still runs, and whatever was left in the background. `terminated` have had TERM."""
    marker_variables = {START_VARIABLE: owner}

    def without_runtimes(pids: Set[int]) -> Set[int]:
        return processes.with_descendants(processes.with_markers(marker_variables, pids) | ranks.running(), pids)

    def advance() -> None:
        if stopping.advance() or stopping.is_stuck:
            done()
        else:
            loop.after(shutdown.POLL_SECONDS, advance)

    target = shutdown.Target(
        lambda: processes.marked(marker_variables, pids=ranks.running()), without_runtimes, ranks.detach_from_mps
    )
    stopping = shutdown.Shutdown(target, number, grace, terminated)
    advance()
