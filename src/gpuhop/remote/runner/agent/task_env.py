"""These functions return the variables that tell a task about its slot and its peers."""

from typing import Mapping, Optional, Sequence

from ...system.rendezvous import rendezvous
from ...system.spawn import Environment
from .devices import Slot


def for_slot(slot: Slot, env: Mapping[str, str], cores: Optional[int] = None) -> Environment:
    """Return a slot's variables for its GPUs, for a rendezvous on this node, and for the number of threads."""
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


def for_debugging(libraries: Sequence[str], folder: str) -> Environment:
    """Return the variables that make these libraries log into the folder.

    Each library puts the process's id, and NCCL the host's name, in place of the percent signs.
    """
    known = {
        "cudnn": {
            "CUDNN_LOGDEST_DBG": f"{folder}/cudnn.%i.log",
            "CUDNN_LOGLEVEL_DBG": "3",
            **dict.fromkeys(("CUDNN_LOGINFO_DBG", "CUDNN_LOGWARN_DBG", "CUDNN_LOGERR_DBG"), "1"),  # Before cuDNN 9.
        },
        "nccl": {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/nccl.%h.%p.log"},
        "cuda": {"CUDA_LAUNCH_BLOCKING": "1", "TORCH_SHOW_CPP_STACKTRACES": "1", "CUDA_LOG_FILE": f"{folder}/cuda.log"},
    }
    return {name: value for library in libraries for name, value in known.get(library, {}).items()}
