"""These functions find out what a running job's GPUs and Python processes are doing, without disturbing them."""

import contextlib
import os
from typing import List, Mapping, Optional

from ...gpus import nvidia
from ...gpus.pool import Gpu
from ...jobdir.inspection import NodeInspection
from ...system import processes
from ...system.commands import NoAnswer, run_command, which

_MAX_PROCESSES = 8
_TIMEOUT_SECONDS = 3.0


def inspect_node(
    name: str, gpus: List[Gpu], marker_variables: Mapping[str, str], path: Optional[str]
) -> NodeInspection:
    """Return each GPU's load and, if py-spy is on `path`, the stacks of the job's Python processes."""
    loads = {}
    with contextlib.suppress(NoAnswer):
        loads = nvidia.loads() if gpus else {}
    rows = [[gpu.label, *loads.get(gpu.key, (None, None))] for gpu in gpus]
    py_spy = which("py-spy", path)
    return NodeInspection(name, rows, _stacks(py_spy, marker_variables) if py_spy else None)


def _stacks(py_spy: str, marker_variables: Mapping[str, str]) -> List[str]:
    stacks = []
    for pid in [pid for pid in sorted(processes.marked(dict(marker_variables))) if _is_python(pid)][:_MAX_PROCESSES]:
        try:  # Without --nonblocking it would pause the process.
            stacks.append(
                run_command([py_spy, "dump", "--nonblocking", "--pid", str(pid)], _TIMEOUT_SECONDS).output[:4000]
            )
        except NoAnswer:
            break
    return stacks


def _is_python(pid: int) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False
