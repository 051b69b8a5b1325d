"""A launcher, and not the agent, starts the ranks of --ranks-per-gpu. This module prepares and finds them."""

import os
from typing import Callable, List, Optional, Set

from ...containers.per_task import export_script
from ...gpus.mps import Daemon
from ...jobdir import paths
from ...system.rendezvous import RANK_VARIABLES
from ...system.spawn import Environment
from .. import messages, ranks
from ..messages import AgentConfig
from .devices import Slot


class NodeRanks:
    """This holds the scripts and the MPS daemons of this node's ranks."""

    def __init__(self, config: AgentConfig, owner: str, workdir: str) -> None:
        self._config = config
        self._owner = owner
        self._workdir = workdir
        self._folder: Optional[str] = None
        self._daemons: List[Daemon] = []

    @property
    def are_prepared(self) -> bool:
        return self._folder is not None

    def prepare(
        self, slots: List[Slot], message: messages.PrepareRanks, environment: Callable[[Slot, int], Environment]
    ) -> None:
        """Write a script for each rank, as `runner/ranks.py` describes. `environment` gives a rank's variables."""
        config = self._config
        self._daemons = list({slot.device.mps for slot in slots if slot.device.mps})
        folder = ranks.folder(self._owner, config.node_name)
        os.mkdir(folder, 0o700)
        self._folder = folder
        defaults = config.task_container.defaults if config.task_container else {}
        for local, slot in enumerate(sorted(slots, key=lambda slot: slot.device.number)):
            rank = config.node * len(slots) + local
            env = environment(slot, rank)
            # A rank has its own step's variables, and needs only what was added for it.
            added = {n: v for n, v in env.items() if os.environ.get(n) != v or n in RANK_VARIABLES}
            added.update(slot.device.variables)
            log = f"{config.folder}/{paths.task_log(0, message.attempt, rank)}"
            with open(f"{folder}/{local}", "wb") as file:
                file.write(ranks.script(message.argv, export_script(added, defaults), self._workdir, log, slot.cpus))

    def running(self) -> Set[int]:
        return ranks.running(self._folder) if self._folder else set()

    def detach_from_mps(self, pids: Set[int]) -> None:
        for daemon in self._daemons:
            daemon.detach_clients(pids)

    def remove_scripts(self) -> None:
        if self._folder:
            import shutil

            shutil.rmtree(self._folder, ignore_errors=True)
