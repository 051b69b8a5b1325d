"""This is a pod's first process. It unpacks the job, runs the runner, and makes the results available to the client.

runner.pyz pod SPEC_FILE
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Callable, Dict, Iterable, Optional

from ..jobdir import file_access, inherit, outputs, paths, starts, submissions
from ..jobdir.pod_spec import GAVE_UP, SPEC_VARIABLE, ExitManifest, PodSpec, control_folder
from ..jobdir.spec import read_job
from ..system import files, formatting
from ..system.errors import GpuhopError, explain
from . import archive, heartbeat, pod_start
from .log_stream import WHOLE, Chunk, LogStreamWriter, sizes, to_line

_POLL_SECONDS = 0.1
_TERMINATION_MESSAGE = "/dev/termination-log"
# A pod's log is rotated at 10 MB, unless the cluster says otherwise, and only the newest part can be read.
_STATE_EVERY_BYTES = 2 << 20
_SAFE_FROM_ROTATION_BYTES = 8 << 20
_MAX_KEPT_BYTES = 3 << 20
_EVICTED_SECONDS = 15.0
_DRAIN_SECONDS = 30.0  # For a client that is following, where the storage lasts.


def main(spec_file: str) -> None:
    """Run the pod that the `PodSpec` in this file describes, and exit."""
    document = files.read_json(spec_file)
    os.environ.update(document.get("secrets", {}))
    if spec_file.startswith(control_folder("")):
        os.unlink(spec_file)
    spec = files.known_fields(PodSpec, document)
    if spec.paid_seconds:
        spec = spec._replace(deadline=time.time() + spec.paid_seconds)
    try:
        sys.exit(_Pod(spec).run())
    except GpuhopError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(explain(error, spec.folder))


class _Pod:
    """This does the work of a pod before, around and after its runner."""

    def __init__(self, spec: PodSpec) -> None:
        self._spec = spec
        self._folder = spec.folder
        self._node = pod_start.node(spec)
        self._runner: Optional[subprocess.Popen[bytes]] = None
        self._is_evicted = False
        self._lines = 0
        self._printed = 0
        self._state_printed_at = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._forward_signal)

    def run(self) -> int:
        """Run the job, unless it has run already, and return the pod's exit code."""
        spec = self._spec
        os.makedirs(control_folder(spec.name), exist_ok=True)
        self._unpack()
        former = [] if self._node else starts.of_submission(self._folder, spec.shard, spec.submission)
        last = starts.read_optional(f"{self._folder}/{paths.summary(former[-1])}") if former else None
        if last and last["ended"] and not last.get("requeue"):
            print("this job has run already")
            return 0  # Anything else would have it made yet again.
        self._lines = len(former)  # A gap in the numbers tells the client that there is more on the storage.
        self._await_peers()
        writer = LogStreamWriter(self._folder, spec.shard, sizes(self._folder))
        code = self._run_runner(writer)
        if not self._node:
            self._finish(writer)
        elif code:
            self._print_failure()
        return code

    def _forward_signal(self, number: int, frame: object) -> None:
        """Pass a stop signal on to the runner, or exit if there is none yet."""
        self._is_evicted = True
        if self._runner is None:
            sys.exit(128 + number)
        self._runner.send_signal(signal.SIGTERM)

    def _unpack(self) -> None:
        """Wait for the job archive and unpack it, unless there is none or that has been done."""
        spec = self._spec
        marker_file = f"{self._folder}/{paths.unpacked(spec.submission)}"
        path = spec.capsule
        if path is None:
            return
        self._wait(lambda: os.path.exists(path) or os.path.exists(marker_file), spec.linger)
        if os.path.exists(marker_file):
            return
        if not os.path.exists(path):
            raise GpuhopError("no client came to upload the job's code")
        archive.unpack(path, self._folder)
        files.write_atomically(f"{self._folder}/{paths.RUNNER}", files.read_bytes(sys.argv[0]))
        parent = read_job(self._folder).parent
        if parent and spec.is_durable and not starts.list_starts(self._folder):
            inherit.copy_outputs(f"{os.path.dirname(self._folder)}/{parent}", self._folder)
        files.write_atomically(marker_file, b"")
        if not spec.peers:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _await_peers(self) -> None:
        """Wait until the name of every peer resolves.

        A peer's name resolves once it has been scheduled. torchrun would give up on one that queues for long.
        """
        peers, limit, began = self._spec.peers, self._spec.seconds_for_peers, time.monotonic()
        if not (peers and _resolves("kubernetes.default.svc")):
            return
        while not all(map(_resolves, peers)):
            if limit and time.monotonic() - began > limit:
                placed = f"only {sum(map(_resolves, peers))} of its {len(peers)} pods were placed"
                reason = f"{placed} within {formatting.duration(limit)}, and they were holding their GPUs"
                with contextlib.suppress(OSError), open(_TERMINATION_MESSAGE, "w") as file:
                    file.write(GAVE_UP + reason)
                raise GpuhopError(reason)
            time.sleep(0.5)

    def _run_runner(self, writer: LogStreamWriter) -> int:
        """Run the runner, print the log stream meanwhile, and return the runner's exit code."""
        spec = self._spec
        argv = [sys.executable, "-I", "-S", sys.argv[0], self._folder, str(spec.submission), str(spec.shard), "--pod"]
        env = {**os.environ, SPEC_VARIABLE: os.fsdecode(files.dumps(spec._asdict()))}
        self._runner = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=2, env=env, start_new_session=True)
        threading.Thread(target=self._await_cancel, daemon=True).start()
        code = None
        while code is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self._runner.wait(_POLL_SECONDS)
            if spec.feeds and self._node:
                self._print(writer.appended(paths.task_log(0, spec.attempt, self._node)))
            elif spec.feeds:
                self._print(writer.chunks())
                if self._printed > self._state_printed_at + _STATE_EVERY_BYTES:
                    self._print_state_again()
        return 128 - code if code < 0 else code

    def _await_cancel(self) -> None:
        """Wait for a cancel on standard input, which is how it comes where no command can be run in the pod."""
        with contextlib.suppress(OSError):
            if os.read(0, 100).startswith(b"cancel"):
                submissions.mark_cancelled(self._folder, self._spec.submission)

    def _finish(self, writer: LogStreamWriter) -> None:
        """Print the kept files if they are small, write the exit manifest, and wait for a client if need be."""
        spec = self._spec
        kept = outputs.kept(self._folder)
        size = sum(version.size for _, version, _ in kept.values())
        is_printed = spec.feeds and size <= _MAX_KEPT_BYTES and self._printed + 2 * size < _SAFE_FROM_ROTATION_BYTES
        if is_printed:
            for name, (path, version, mode) in kept.items():
                self._print([Chunk(name, WHOLE, files.read_bytes(path), [version.modified, mode])], compress=True)
        if not spec.is_durable:
            seconds = 0.0 if is_printed else spec.linger
        else:
            seconds = _DRAIN_SECONDS if spec.linger and not spec.feeds and heartbeat.has_client(spec.name) else 0.0
        was_evicted = self._is_evicted
        if was_evicted:
            seconds = min(seconds, _EVICTED_SECONDS)
        exit_manifest = ExitManifest(
            kept={name: output.version for name, output in kept.items()},
            has_more=outputs.has_others(self._folder, kept),
            lingers=bool(seconds),
            time=time.time(),
            is_private=not spec.is_durable or file_access.is_private(self._folder),
        )
        path = paths.exit_manifest(spec.submission, spec.shard)
        files.write_atomically(f"{self._folder}/{path}", files.pack(exit_manifest._asdict()))
        if spec.feeds:
            self._print_state_again()
            self._print(writer.document(path), compress=True)

        def is_over() -> bool:
            is_newly_evicted = self._is_evicted and not was_evicted
            return is_newly_evicted or heartbeat.is_released(spec.name)

        self._wait(is_over, seconds, extends=not spec.is_durable)

    def _print_state_again(self) -> None:
        """Print all that the job's state rests on again, for a reader of a log that has been rotated."""
        for start in starts.list_starts(self._folder, self._spec.shard):
            for name, at in ((paths.owner(start), WHOLE), (paths.journal(start), 0), (paths.summary(start), WHOLE)):
                with contextlib.suppress(FileNotFoundError):
                    self._print([Chunk(name, at, files.read_bytes(f"{self._folder}/{name}"))], compress=True)
        self._state_printed_at = self._printed

    def _print(self, chunks: Iterable[Chunk], compress: bool = False) -> None:
        for chunk in chunks:
            self._lines += 1
            self._printed += sys.stdout.buffer.write(to_line(self._lines, chunk, compress))
        sys.stdout.buffer.flush()

    def _print_failure(self) -> None:
        """Print why this pod failed. The client never reads the start of a second or later pod."""
        reasons: Dict[float, str] = {}
        for name in os.listdir(f"{self._folder}/{paths.STARTS}"):
            owner = starts.read_optional(f"{self._folder}/{paths.owner(name)}") or {}
            summary = starts.read_optional(f"{self._folder}/{paths.summary(name)}")
            if summary and owner.get("host") == os.uname().nodename:
                setup = starts.log_tail(f"{self._folder}/{paths.setup_log(name, 0)}", 3)
                detail = f": {setup}" if setup and not summary["exit_code"] else ""
                reasons[summary["updated"]] = (summary["reason"] or "its runner failed") + detail
        print(reasons[max(reasons)] if reasons else "its runner died")

    def _wait(self, is_over: Callable[[], bool], seconds: float, extends: bool = True) -> None:
        """Wait until `is_over` holds, for at most `seconds`. With `extends`, wait on while a client is connected."""
        until = time.monotonic() + seconds
        while seconds and not is_over():
            if time.monotonic() > until and not (extends and heartbeat.has_client(self._spec.name)):
                return
            time.sleep(_POLL_SECONDS)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError:
        return False
