"""This is `srun` for a script that has no Slurm job of its own. It starts a step's ranks on this machine."""

import contextlib
import fcntl
import itertools
import os
import select
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Dict, Iterator, List, Optional

from ..gpus import pool
from ..system.errors import GpuhopError, explain
from . import emulation, file_names, request, values
from .directives import asks_for_gpus
from .step import Step, check_ranks, parse

_POLL_SECONDS = 0.02
_KILL_WAIT_SECONDS = 10.0
_LARGEST_PIPE_BYTES = 1 << 20
_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PREFIXES_ALWAYS_EXPORTED = ("SLURM", "GPUHOP_", "CUDA_", "ROCR_", "HIP_")
_printing = threading.Lock()


def main(*arguments: str) -> None:
    """Run the step, and exit with the highest exit code of its ranks."""
    try:
        step = parse(arguments)
        if not step.command:
            sys.exit("srun: fatal: No command given to execute.")
        count = step.number("ntasks") or step.number("ntasks-per-node") or int(os.environ.get("SLURM_NTASKS", "1"))
        check_ranks(step, count)
        environments = _environments(step, count)
        time_limit, patience = request.value(step.options, "time", values.seconds), step.number("wait")
    except GpuhopError as error:
        emulation.refuse(f"without a Slurm job of its own, the script cannot run this step: {error}")
    ranks = _Ranks(step)
    try:
        for env in environments:
            ranks.start(env)
    except OSError as error:
        ranks.signal(signal.SIGKILL)
        print(f"srun: error: {explain(error, step.command[0])}", file=sys.stderr)
        sys.exit(error.errno)
    sys.exit(ranks.wait(time_limit, patience))


def _environments(step: Step, count: int) -> List[Dict[str, str]]:
    """Return the whole environment of each rank."""
    exported = request.value(step.options, "export", values.export) or values.Export(True, [], {})
    shared = {
        name: value
        for name, value in os.environ.items()
        if exported.inherits_all or name in exported.inherited or name.startswith(_PREFIXES_ALWAYS_EXPORTED)
    }
    shared.update(exported.assigned)
    number, size = str(_next_step_number()), str(count)
    shared.update(dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), number))
    shared.update(dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"), size))
    shared.update(dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), size))
    shared.update(SLURM_STEP_NODELIST=os.environ["SLURMD_NODENAME"], SLURM_STEP_NUM_NODES="1")
    shared.update(SLURM_LAUNCH_NODE_IPADDR="127.0.0.1", SLURM_GTIDS=",".join(map(str, range(count))))
    if step.number("cpus-per-task"):
        shared["SLURM_CPUS_PER_TASK"] = str(step.number("cpus-per-task"))
    return [
        dict(shared, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), **gpus)
        for rank, gpus in enumerate(_gpu_variables(step, count))
    ]


def _next_step_number() -> int:
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            os.mkdir(emulation.state_path(f"step.{number}"))
            break
    return number


def _gpu_variables(step: Step, count: int) -> List[Dict[str, str]]:
    """Return the variables for each rank's GPUs. A step that asks for none sees all of the script's."""
    asked = {name: step.options[name] for name in step.options if name.startswith(("gpus", "gres"))}
    if not asks_for_gpus(asked) and "SLURM_GPUS_PER_TASK" in os.environ and asked.get("gres") != "none":
        asked["gpus-per-task"] = os.environ["SLURM_GPUS_PER_TASK"]
    needed = 0 if asked.get("gres") == "none" else request.of({**asked, "nodes": "1", "ntasks": str(count)}).gpus
    if needed is None:
        return [{}] * count
    variable = emulation.read_job().gpu_variable
    visible = [pool.Gpu(entry, entry) for entry in pool.visible_entries(os.environ.get(variable, ""))]
    if needed > len(visible):
        raise GpuhopError(f"it asks for {needed} of the job's GPUs, and the job has {len(visible)}")
    own = visible[:needed] if "overlap" in step.options else _lock_gpus(visible, needed)
    share = needed // count if "gpus-per-task" in asked and "none" not in (step.options.get("gpu-bind") or "") else 0
    of_script = pool.Pool(visible, variable, inherited=True)
    return [
        of_script.variables(own[rank * share : (rank + 1) * share] if share else own, os.environ)
        for rank in range(count)
    ]


def _lock_gpus(gpus: List[pool.Gpu], needed: int) -> List[pool.Gpu]:
    """Wait for that many GPUs that no other step has, and keep them until this process ends."""
    with open(emulation.state_path("choosing"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Two steps must not each hold a part of what both need.
        locks = {gpu: os.open(emulation.state_path(f"gpu.{gpu.id}"), os.O_WRONLY | os.O_CREAT) for gpu in gpus}
        taken: List[pool.Gpu] = []
        while True:
            for gpu in (gpu for gpu in gpus if gpu not in taken and len(taken) < needed):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(locks[gpu], fcntl.LOCK_EX | fcntl.LOCK_NB)
                    taken.append(gpu)
            if len(taken) == needed:
                return [gpu for gpu in gpus if gpu in taken]
            time.sleep(_POLL_SECONDS)


class _Ranks:
    """This starts the processes of one step, copies their input and output, and waits for them."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._processes: List[subprocess.Popen[bytes]] = []
        self._copiers: List[threading.Thread] = []
        self._have_ended = threading.Event()
        self._files: Dict[str, IO[bytes]] = {}
        for name in _FORWARDED:
            signal.signal(signal.Signals[name], lambda number, frame: self.signal(number))

    def start(self, env: Dict[str, str]) -> None:
        options = self._step.options
        folder = options.get("chdir") or "."
        output = self._open(options.get("output"), folder, env)
        errors = self._open(options.get("error"), folder, env) or output
        streams = [output or sys.stdout.buffer, errors or sys.stderr.buffer]
        is_alone = env["SLURM_NTASKS"] == "1"
        # Several ranks share the input, and their lines must not be mixed.
        is_copied = not is_alone or "label" in options
        stdout, stderr = (subprocess.PIPE, subprocess.PIPE) if is_copied else streams
        process = subprocess.Popen(
            self._step.command,
            env=env,
            cwd=folder,
            stdin=None if is_alone else subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
        )
        self._processes.append(process)
        width = len(str(int(env["SLURM_NTASKS"]) - 1))
        label = f"{env['SLURM_PROCID']:>{width}}: ".encode() if "label" in options else b""
        for pipe, stream in zip((process.stdout, process.stderr), streams) if is_copied else ():
            self._copiers.append(
                threading.Thread(target=_copy_lines, args=(pipe, stream, label, self._have_ended), daemon=True)
            )
            self._copiers[-1].start()

    def signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def wait(self, time_limit: Optional[float], patience: Optional[int]) -> int:
        """Wait for the ranks, and return the step's exit code. `patience` is how long after the first has ended."""
        if len(self._processes) > 1:
            threading.Thread(target=self._copy_input, daemon=True).start()
        stop_at = time.monotonic() + (time_limit or float("inf"))
        stop_signal = signal.SIGTERM
        codes: Dict[int, int] = {}
        stops_on_failure = self._step.options.get("kill-on-bad-exit", os.environ.get("SLURM_KILL_BAD_EXIT", "0")) != "0"
        while len(codes) < len(self._processes):
            time.sleep(_POLL_SECONDS)
            for rank, process in enumerate(self._processes):
                if rank not in codes and process.poll() is not None:
                    codes[rank] = _report(rank, process.returncode)
                    if stop_signal == signal.SIGTERM and (patience or (codes[rank] and stops_on_failure)):
                        delay = 0 if codes[rank] and stops_on_failure else patience or 0
                        stop_at = min(stop_at, time.monotonic() + delay)
            if time.monotonic() >= stop_at:
                self.signal(stop_signal)
                stop_signal, stop_at = signal.SIGKILL, time.monotonic() + _KILL_WAIT_SECONDS
        self._have_ended.set()
        for copier in self._copiers:
            copier.join()
        return max(codes.values())

    def _open(self, pattern: Optional[str], folder: str, env: Dict[str, str]) -> Optional[IO[bytes]]:
        """Return the file that a rank's --output or --error names. Ranks may share one."""
        if not pattern or pattern == "all":
            return None
        path = os.devnull if pattern == "none" else os.path.join(folder, file_names.fill(pattern, env))
        if path not in self._files:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            mode = self._step.options.get("open-mode") or env.get("SLURM_OPEN_MODE", "truncate")
            self._files[path] = open(path, "ab" if mode.lower().startswith("a") else "wb")  # noqa: SIM115
        return self._files[path]

    def _copy_input(self) -> None:
        """Give every rank all of the input."""
        pipes = [process.stdin for process in self._processes if process.stdin]
        with contextlib.suppress(OSError):
            for data in iter(lambda: os.read(0, 1 << 16), b""):
                for pipe in pipes:
                    with contextlib.suppress(BrokenPipeError):
                        os.write(pipe.fileno(), data)
        for pipe in pipes:
            pipe.close()


def _copy_lines(pipe: IO[bytes], stream: IO[bytes], label: bytes, have_ended: threading.Event) -> None:
    """Copy a rank's output by whole lines. A progress bar's carriage return ends one too."""
    pending = b""
    for data in _chunks(pipe, have_ended):
        lines = (pending + data).splitlines(keepends=True)
        pending = b"" if lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) > 1 << 20 else lines.pop()
        _write(stream, b"".join(label + line for line in lines))
    if pending:
        _write(stream, label + pending + (b"\n" if label else b""))


def _chunks(pipe: IO[bytes], have_ended: threading.Event) -> Iterator[bytes]:
    """Yield all that a rank prints. A process that it has left behind may hold the pipe open, and is not awaited."""
    is_last = False
    while not is_last:
        is_last = have_ended.is_set()
        if select.select([pipe], [], [], 0 if is_last else _POLL_SECONDS)[0]:
            data = os.read(pipe.fileno(), _LARGEST_PIPE_BYTES)
            if not data:
                return
            yield data


def _write(stream: IO[bytes], data: bytes) -> None:
    with _printing, contextlib.suppress(BrokenPipeError):
        stream.write(data)
        stream.flush()


def _report(rank: int, status: int) -> int:
    """Print how a rank has failed, in srun's words, and return its exit code as a shell gives it."""
    if status:
        names = {signal.SIGKILL.value: "Killed", signal.SIGTERM.value: "Terminated"}
        names[signal.SIGSEGV.value] = "Segmentation fault"
        how = f"Exited with exit code {status}" if status > 0 else names.get(-status, f"Signal {-status}")
        _write(sys.stderr.buffer, os.fsencode(f"srun: error: {os.environ['SLURMD_NODENAME']}: task {rank}: {how}\n"))
    return status if status >= 0 else 128 - status
