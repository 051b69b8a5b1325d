"""These functions tell what role this process has, and what it is doing at the moment."""

import os
import re
import sys
from types import FrameType
from typing import Any, Iterator, Optional

torch: Any = sys.modules.get("torch")

_LAUNCHER = re.compile(r"(^|/)(torchrun|accelerate|deepspeed)$|/torch/(distributed|_inductor)/")
# A backward pass puts back its thread's former state when it ends, the profiler's included.
_UNSAFE_FILES = re.compile(r"/torch/(autograd/|profiler/|jit/_trace|_dynamo/convert_frame)")


def stack(frame: Optional[FrameType]) -> Iterator[FrameType]:
    """Yield the frame and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def is_unsafe_to_profile(frame: Optional[FrameType]) -> bool:
    """Tell whether starting or stopping a profiler in this frame could do harm."""
    if any(_UNSAFE_FILES.search(each.f_code.co_filename) for each in stack(frame)):
        return True
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_importing(frame: Optional[FrameType]) -> bool:
    """Tell whether an import is under way. The profiler imports parts of PyTorch, and must not find them half made."""
    return any("importlib._bootstrap" in each.f_code.co_filename for each in stack(frame))


def compilations() -> int:
    """Return a number that changes whenever torch.compile does some work."""
    timings = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return sum(map(len, list(timings.values())))


def is_helper() -> bool:
    """Tell whether this is a launcher, a compiler's worker, or a child that is not a rank, such as a data loader."""
    processes = sys.modules.get("multiprocessing")
    is_child = processes is not None and processes.current_process()._parent_pid is not None
    is_child = is_child or "--multiprocessing-fork" in getattr(sys, "orig_argv", sys.argv)  # Even as it starts.
    is_launcher = script() == "-m" or _LAUNCHER.search(script())  # "-m" until Python has found the module.
    return bool(is_launcher) or (is_child and not _is_distributed())


def script() -> str:
    return sys.argv[0] if sys.argv else "python"


def rank() -> int:
    """Return this process's distributed rank, from PyTorch or else from the environment. The default is 0."""
    if _is_distributed():
        return int(torch.distributed.get_rank())
    from_env = os.environ.get("RANK") or os.environ.get("PET_NODE_RANK", "")
    return int(from_env) if from_env.isdigit() else 0


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())
