"""This module runs PyTorch's profiler and writes its trace file."""

import gzip
import io
import os
import tempfile
import threading
from typing import Any, Optional

from ...jobdir import profiles
from ...system import files
from . import process
from .process import torch

_WORK = (b'"cpu_op"', b'"kernel"')


class Recording:
    """A recording is one session of PyTorch's profiler. It must begin and end on the same thread."""

    def __init__(self, with_stacks: bool, is_by_steps: bool) -> None:
        self.is_by_steps = is_by_steps
        self.thread = threading.get_ident()
        self.has_begun = False
        self.first_step: Optional[int] = None
        self.whole_steps = 0
        self.rank = process.rank()
        self._step: Any = None
        self._cut_step: Optional[str] = None
        activities = set(torch.profiler.supported_activities())
        if not torch.cuda.is_initialized():  # The profiler would make a context, which takes the GPU's memory.
            activities.discard(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(activities=activities, with_stack=with_stacks)
        self._profiler.prepare_trace()

    def begin(self) -> None:
        self._profiler.start_trace()
        self.has_begun = True

    def begin_step(self, number: int) -> None:
        self.first_step = self.first_step or number
        self._step = torch.autograd.profiler.record_function(f"ProfilerStep#{number}")
        self._step.__enter__()

    def end_step(self) -> None:
        if self._step:
            self._step.__exit__(None, None, None)
            self._step = None
            self.whole_steps += 1

    def end(self) -> None:
        if not self.has_begun:
            self.begin()
        if self._step:
            self._cut_step = self._step.name
            self._step.__exit__(None, None, None)
        self._profiler.stop_trace()

    def save(self, folder: str) -> Optional[str]:
        """Write the trace and return its file name, or None if PyTorch did no work.

        Raise FileExistsError if this attempt has already saved a trace that is as good.
        """
        name = profiles.FILE.format(self.rank)
        # A task may run several scripts. The first trace stays, but one of steps replaces one of time.
        # The name inside the gzip header says which this is.
        attempt = f"{os.environ.get('GPUHOP_JOB')}.{os.environ.get('GPUHOP_ATTEMPT')}."
        origin = attempt + ("steps" if self.is_by_steps else "time")
        packed = self._export(f"{origin}.{name[:-3]}")
        if packed is None:
            return None
        if (origin if self.is_by_steps else attempt).encode() in _header(f"{folder}/{name}"):
            raise FileExistsError(name)
        os.makedirs(folder, exist_ok=True)
        files.write_atomically(f"{folder}/{name}", packed)
        return name

    def _export(self, inner_name: str) -> Optional[bytes]:
        """Return the trace in gzip form, or None if it holds no operator or kernel."""
        packed, has_work = io.BytesIO(), False
        with tempfile.TemporaryDirectory(prefix="gpuhop-trace-") as scratch:
            self._profiler.export_chrome_trace(f"{scratch}/trace.json")
            with open(f"{scratch}/trace.json", "rb") as plain, gzip.GzipFile(inner_name, "wb", 3, packed) as out:
                tail = b""
                for block in iter(lambda: plain.read(1 << 20) + plain.readline(), b""):
                    has_work = has_work or any(mark in block for mark in _WORK)
                    if self._cut_step:  # It must not count among the steps' times.
                        block = block.replace(f'"{self._cut_step}"'.encode(), b'"unfinished step"')
                    out.write(block)
                    tail = (tail + block)[-64:]
        if not tail.rstrip().endswith(b"}"):  # PyTorch does not report a failed write.
            raise OSError(f"PyTorch wrote only part of the trace. Is {tempfile.gettempdir()} full?")
        return packed.getvalue() if has_work else None


def _header(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(128)
    except FileNotFoundError:
        return b""
