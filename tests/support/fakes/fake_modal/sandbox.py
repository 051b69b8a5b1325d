"""One Sandbox: it waits for capacity, runs, and remembers why it ended."""

import contextlib
import queue
import threading
import time

from modal_proto import api_pb2

from fake_machine import Machine

from .log import Log
from .rpc import new_id

RESULT, STATUS = api_pb2.GenericResult, api_pb2.SandboxStatus

# Any other reason reads as terminated.
RESULTS = {
    "exited": RESULT.GENERIC_STATUS_SUCCESS,
    "failed": RESULT.GENERIC_STATUS_FAILURE,
    "start_failed": RESULT.GENERIC_STATUS_INIT_FAILURE,
    "timeout": RESULT.GENERIC_STATUS_TIMEOUT,
    "idle_timeout": RESULT.GENERIC_STATUS_IDLE_TIMEOUT,
    "memory_limit": RESULT.GENERIC_STATUS_KERNEL_OOM_KILL,
    "memory_contention": RESULT.GENERIC_STATUS_MEMORY_MANAGER_EVICTION,
    "memory_thrashing": RESULT.GENERIC_STATUS_MEMORY_THRASHING_EVICTION,
    "platform_error": RESULT.GENERIC_STATUS_INTERNAL_FAILURE,
}


class Sandbox:
    def __init__(self, service, request, image, disk, env):
        self._service, self._disk = service, disk
        self.id, self.task_id = new_id("sb"), ""
        self.app_id, self.definition, self.image, self.env = request.app_id, request.definition, image, env
        self.name = self.definition.name
        self.tags = {tag.tag_name: tag.tag_value for tag in request.tags}
        gpu = self.definition.resources.gpu_config
        self.gpu = f"{gpu.gpu_type}:{gpu.count}" if gpu.count else None
        self.log = Log()
        self.created = self._changed = time.time()
        self.is_running = True  # Also while it waits for capacity.
        self.reason = self.exit_code = self.machine = None
        self._input, self._input_index = queue.SimpleQueue(), 0
        self._is_powered = True
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    def end(self, reason, signal=None, grace=0):
        STATUS.TerminationReason.Value(f"TERMINATION_REASON_{reason.upper()}")
        with self._lock:
            self.reason = self.reason or reason
        if self.machine:
            if signal:
                self.machine.signal(signal)
                self.machine.wait(grace)
            self.machine.kill()
        self._thread.join()

    def power_off(self):
        with self._lock:
            self._is_powered = False
        if self.machine:
            self.machine.kill()
        self._thread.join()

    def write(self, index, data, eof):
        """Every handle numbers its writes from 1, so a second client's look like retries of the first's."""
        if index > self._input_index or not self._service.drops_repeated_stdin:
            self._input_index = index
            self._input.put(data)
            if eof:
                self._input.put(None)

    def result(self):
        if self.is_running:
            return None
        return {"status": RESULTS.get(self.reason, RESULT.GENERIC_STATUS_TERMINATED), "exitcode": self.exit_code}

    def status(self):
        is_running, reason = self.is_running, self.reason
        state = "TERMINATED" if not is_running else "TERMINATING" if reason else "READY" if self.machine else "CREATED"
        status = {"state": f"STATE_{state}", "since": {"seconds": int(self._changed)}}
        status["is_running"] = is_running and bool(self.machine)
        if reason:
            status["termination_reason"] = f"TERMINATION_REASON_{reason.upper()}"
        if not is_running:
            status["terminated_with_error"] = reason not in ("exited", "user_terminated")
            status["exit_code"] = self.exit_code if reason in ("exited", "failed") else None
        return status

    def _live(self):
        while self._service.no_capacity and self._is_powered and not self.reason:
            time.sleep(0.02)
        with self._lock:
            if self._is_powered and not self.reason:
                self._boot()
        if self.machine and self.machine.wait(self.definition.timeout_secs or 300) is None:
            self.reason = self.reason or "timeout"
            self.machine.kill()
        self._input.put(None)
        with self._lock:
            if self._is_powered:
                self.exit_code = self.machine.wait() if self.machine else None
                self.reason = self.reason or ("failed" if self.exit_code else "exited")
                self._changed, self.is_running = time.time(), False

    def _boot(self):
        task_id = new_id("ta")
        self.machine = Machine(
            self._service.folder / "machines",
            [*self.image.entrypoint, *self.definition.entrypoint_args] or ["sleep", "infinity"],
            hostname="modal",
            disk=self._disk,
            env={"MODAL_SANDBOX_ID": self.id, "MODAL_TASK_ID": task_id} | self.env,
            on_output=self.log.write,
            workdir=self.definition.workdir or "/",
            stdin=True,
        )
        self.task_id, self._changed = task_id, time.time()
        threading.Thread(target=self._feed, daemon=True).start()

    def _feed(self):
        with contextlib.suppress(OSError, ValueError), self.machine.stdin as pipe:
            for data in iter(self._input.get, None):
                pipe.write(data)
