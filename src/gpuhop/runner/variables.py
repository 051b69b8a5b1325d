"""The variables that tell a task about its slot and its peers."""

from typing import Mapping, Optional

from .devices import Slot
from .launcher import Environment


def for_slot(slot: Slot, env: Mapping[str, str], cores: Optional[int] = None) -> Environment:
    port = str(slot.port.free_number())
    variables = {
        **rendezvous("127.0.0.1", port, nodes=1, node=0),
        "PET_NPROC_PER_NODE": str(len(slot.device.gpus) or 1),
        **slot.device.variables,
    }
    threads = cores or len(slot.cpus)
    if threads and not env.get("OMP_NUM_THREADS"):
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables


def rendezvous(address: str, port: str, nodes: int, node: int) -> Environment:
    """torchrun reads PET_* as defaults for its options."""
    return {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
        "PET_NNODES": str(nodes),
        "PET_NODE_RANK": str(node),
    }


def chosen_by_user(env: Mapping[str, str]) -> Environment:
    """Those of the variables above that `-e` sets. The user's values win."""
    chosen = {name: value for name, value in env.items() if name.startswith(("MASTER_", "PET_"))}
    return {**{f"PET_{name}": value for name, value in chosen.items() if name.startswith("MASTER_")}, **chosen}
