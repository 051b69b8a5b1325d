"""`Nvml` reads GPUs through NVIDIA's management library, which answers far sooner than `nvidia-smi`."""

import ctypes
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from typing import Dict, Optional

from .nvidia import GpuUse

_LIBRARY = "libnvidia-ml.so.1"
_SUCCESS = 0
_MEMORY_V2 = 0x02000028
_UNKNOWN = 2**64 - 1
_MOST_PROCESSES = 1024
_MEGABYTE = 1 << 20


class _Memory(ctypes.Structure):
    _fields_ = [("version", c_uint), *((name, c_ulonglong) for name in ("total", "reserved", "free", "used"))]


class _Process(ctypes.Structure):
    _fields_ = [("pid", c_uint), ("bytes", c_ulonglong), ("gpu_instance", c_uint), ("compute_instance", c_uint)]


class _Utilization(ctypes.Structure):
    _fields_ = [("gpu", c_uint), ("memory", c_uint)]


class Nvml:
    """A call may hang with the driver, so this is used only in a process of its own."""

    def __init__(self) -> None:
        """Raise OSError if the library is missing, is older than driver 510, or cannot reach the driver."""
        library = ctypes.CDLL(_LIBRARY)
        try:
            start = library.nvmlInitWithFlags
            self._get_handle = library.nvmlDeviceGetHandleByUUID
            self._get_memory = library.nvmlDeviceGetMemoryInfo_v2
            self._get_utilization = library.nvmlDeviceGetUtilizationRates
            self._process_lists = [
                library.nvmlDeviceGetComputeRunningProcesses_v3,
                library.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            ]
        except AttributeError as error:
            raise OSError(str(error)) from None
        code = start(0)
        if code != _SUCCESS:
            raise OSError(f"nvmlInitWithFlags returned {code}")

    def read(self, uuid: str) -> Optional[GpuUse]:
        """Return the use of a card or a MIG slice, or None if NVML does not know it."""
        handle = c_void_p()
        if self._get_handle(uuid.encode(), byref(handle)) != _SUCCESS:
            return None
        use = GpuUse(None, None, None, self._processes(handle))
        memory, utilization = _Memory(version=_MEMORY_V2), _Utilization()
        if self._get_memory(handle, byref(memory)) == _SUCCESS:
            # What the driver reserves is as lost to tasks as what is used.
            use = use._replace(total=memory.total // _MEGABYTE, used=(memory.total - memory.free) // _MEGABYTE)
        if self._get_utilization(handle, byref(utilization)) == _SUCCESS:
            use = use._replace(percent=utilization.gpu)
        return use

    def _processes(self, handle: c_void_p) -> Dict[int, int]:
        found = {}
        for get_list in self._process_lists:
            count, entries = c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
            if get_list(handle, byref(count), entries) == _SUCCESS:
                known = (entry for entry in entries[: count.value] if entry.bytes not in (0, _UNKNOWN))
                found.update({entry.pid: entry.bytes // _MEGABYTE for entry in known})
        return found
