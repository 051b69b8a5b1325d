"""This module runs the tasks of a `map` or an `Executor` on one node.

A call that is the first of its process starts as any task does, and one that is the last ends as any task does. In
between, the process is a `Worker`.
"""

import functools
import json
import os
import signal
import time
from typing import Callable, Dict, List, Optional, Sequence

from ...jobdir import calls, paths, reading
from ...jobdir.call_progress import Location
from ...system import formatting
from ...system.causes import Cause
from ...system.loop import Loop
from ...system.spawn import Launch
from .. import messages
from ..messages import AgentConfig, RunTask
from ..orphans import START_VARIABLE
from .devices import Slot
from .log_pipe import LogPipe, WorkerLogPipe
from .process_group import Exit
from .tasks import NodeTasks
from .worker import Worker

_MANY_CALLS = 20


class _Call:
    """This is a call that has been given to a worker."""

    def __init__(self, worker: Worker, message: RunTask) -> None:
        self.worker = worker
        self.message = message
        self.given_at = time.monotonic()
        self.has_begun = False


class NodeCalls(NodeTasks):
    """This keeps a worker on each slot, and reports where the result of each call is."""

    def __init__(self, loop: Loop, send: Callable[[object], None], config: AgentConfig) -> None:
        super().__init__(loop, send, config)
        assert config.calls
        self._has_initializer = config.calls.initializer is not None
        # A container runtime that wraps each task passes no socket on.
        self._per_worker = 1 if self._is_wrapped else config.calls.per_worker
        self._calls: Dict[int, _Call] = {}  # These three are by slot.
        self._idle: Dict[int, Worker] = {}
        self._result_bytes: Dict[int, int] = {}
        self._workers: List[Worker] = []  # All that have a process.

    @property
    def keeps_workers(self) -> bool:
        return self._per_worker is None or self._per_worker >= _MANY_CALLS

    def idle_workers(self) -> Dict[int, int]:
        return {slot: worker.group.leader for slot, worker in self._idle.items()}

    def run(self, slot: Slot, message: RunTask) -> None:
        if slot.number not in self._result_bytes:
            os.makedirs(f"{self._folder}/{paths.RESULTS}", exist_ok=True)
            self._result_bytes[slot.number] = 0
        worker = self._idle.pop(slot.number, None)
        if worker and worker.can_take_a_call:
            self._give(worker, slot, message)
        elif self._per_worker == 1:
            self._start_process(slot, message._replace(env=self._variables(message, is_last=True)))
        else:
            self._start_worker(slot, message)

    def vacate(self, slots: Sequence[Slot], done: Callable[[], None]) -> None:
        self._dismiss([self._idle.pop(slot.number) for slot in slots if slot.number in self._idle], done)

    def close(self, number: signal.Signals, is_early: bool, was_signalled: bool, done: Callable[[], None]) -> None:
        """Dismiss the workers too. Unless the job is being stopped, they get to finish before anything is signalled."""
        close_tasks = functools.partial(super().close, number, is_early, was_signalled)
        if is_early:
            close_tasks(lambda: self._dismiss(self._workers, done))
        else:
            self._dismiss(self._workers, lambda: close_tasks(done))

    def _variables(self, message: RunTask, is_last: bool) -> Dict[str, str]:
        assignment = calls.Assignment(message.call, self._results_file(message.slot), is_last)
        return {**message.env, calls.CALL_VARIABLE: json.dumps(assignment)}

    def _results_file(self, slot: int) -> str:
        return calls.results_file(self._config.start, self._config.node, slot)

    def _start_worker(self, slot: Slot, message: RunTask) -> None:
        worker = Worker(
            self._loop, functools.partial(self._call_begun, slot), functools.partial(self._call_ended, slot)
        )
        self._calls[slot.number] = _Call(worker, message)
        env = {**self._variables(message, is_last=False), calls.WORKER_VARIABLE: _worker_name(message)}
        self._start_process(slot, message._replace(env=env), worker.its_input.fileno())

    def _give(self, worker: Worker, slot: Slot, message: RunTask) -> None:
        """Have an idle worker make a call."""
        assert self._empty_files
        self._empty_files.reuse_folder_for(message.task)
        is_last = worker.calls_given + 1 == self._per_worker
        variables = self._env.own_variables(message.task, self._variables(message, is_last), message.parameters)
        if self._watched:
            self._watched.begin(message)
        self._calls[slot.number] = _Call(worker, message)
        self._running[slot.number] = worker.group
        worker.log_pipe.switch(f"{self._folder}/{message.log}")
        worker.group.limit(self._settings.task_time)
        worker.send(variables)

    def _open_task_log(self, message: RunTask, launch: Launch) -> LogPipe:
        if message.slot not in self._calls:
            return super()._open_task_log(message, launch)
        return WorkerLogPipe(self._loop, f"{self._folder}/{message.log}", self._send, is_lazy=True)

    def _monitor(self, slot: Slot, task: int, pid: int, kills_before: int, log_pipe: LogPipe) -> None:
        call = self._calls.get(slot.number)
        if call is None:
            super()._monitor(slot, task, pid, kills_before, log_pipe)
            return
        assert isinstance(log_pipe, WorkerLogPipe)
        markers = {START_VARIABLE: self._owner, calls.WORKER_VARIABLE: _worker_name(call.message)}
        finish = functools.partial(self._worker_gone, slot, call.worker)
        group = self._monitor_group(slot, task, pid, kills_before, log_pipe, markers, finish)
        if self._has_initializer:  # Loading a model may take longer than a call is allowed.
            group.limit(None)
        call.worker.started(group, log_pipe)
        self._workers.append(call.worker)

    def _call_begun(self, slot: Slot, worker: Worker) -> None:
        self._calls[slot.number].has_begun = True
        if worker.calls_given == 1:
            worker.group.limit(self._settings.task_time)

    def _call_ended(self, slot: Slot, worker: Worker, code: int) -> None:
        if worker.group.is_being_stopped:  # The call is unfinished, whatever it has returned.
            worker.disconnect()
            return
        call = self._calls.pop(slot.number)
        worker.group.limit(None)
        worker.log_pipe.drain()
        self._idle[slot.number] = worker
        result = Exit(code, time.monotonic() - call.given_at, None)
        self._finish(slot, call.message.task, worker.log_pipe, result, ran_out_of_memory=False)

    def _worker_gone(self, slot: Slot, worker: Worker, result: Exit, ran_out_of_memory: bool) -> None:
        """Forget a worker that has exited, and end any call that it had been given."""
        self._workers.remove(worker)
        if self._idle.get(slot.number) is worker:
            del self._idle[slot.number]
        call = self._calls.get(slot.number)
        if call and call.worker is worker:
            del self._calls[slot.number]
            self._end_last_call(slot, call, result, ran_out_of_memory)
        worker.has_gone()

    def _end_last_call(self, slot: Slot, call: _Call, result: Exit, ran_out_of_memory: bool) -> None:
        """End the call of a worker that has exited. One that it died before taking up goes to a new worker."""
        answers = call.worker.last_answers()
        has_begun = call.has_begun or bool(answers)
        if not (has_begun or call.worker.calls_given == 1 or result.stopped):
            self._start_again(slot, call.message)
            return
        if answers and answers[-1] != calls.BEGUN:  # It made the call before it died.
            result = result._replace(code=answers[-1])
        result = result._replace(seconds=time.monotonic() - call.given_at)
        self._finish(slot, call.message.task, call.worker.log_pipe, result, ran_out_of_memory)
        has_crashed = not result.stopped and result.code != calls.INITIALIZER_EXIT
        # --per-gpu auto takes a kill beside other workers for a lack of memory, and tries again with fewer.
        was_crowded = self._settings.per_gpu_auto and self._workers and result.code == 128 + signal.SIGKILL
        if self._has_initializer and has_crashed and not has_begun and not was_crowded:
            reason = f"the initializer crashed with {formatting.exit_code(result.code)}"
            self._send(messages.Failed(reason, Cause.INITIALIZER_FAILED))

    def _start_again(self, slot: Slot, message: RunTask) -> None:
        del self._running[slot.number]
        try:
            self._start_worker(slot, message._replace(is_watched=False))  # It has its watch already.
        except OSError as error:
            self._send(messages.failed(error))

    def _free_slot(self, ended: messages.TaskEnded) -> None:
        never_started = self._calls.pop(ended.slot, None)
        if never_started:
            never_started.worker.disconnect()
        result = self._new_result(ended)
        if ended.outcome == "succeeded" and result is None:  # As after `os._exit(0)`.
            ended = ended._replace(outcome="failed")
        super()._free_slot(ended._replace(result=result))

    def _new_result(self, ended: messages.TaskEnded) -> Optional[Location]:
        """Return what the call has added to its slot's file of results, unless it was cut short."""
        name, offset = self._results_file(ended.slot), self._result_bytes[ended.slot]
        size = self._result_bytes[ended.slot] = reading.size_of(f"{self._folder}/{name}")
        is_whole = ended.code in (0, calls.RAISED_EXIT, calls.INITIALIZER_EXIT) and size > offset
        return Location(name, offset, size - offset) if is_whole else None

    def _dismiss(self, workers: Sequence[Worker], done: Callable[[], None]) -> None:
        """Have these idle workers exit, and then call `done`."""
        left = set(workers)

        def one_has_gone(worker: Worker) -> None:
            left.remove(worker)
            if not left:
                done()

        for worker in workers:
            worker.when_gone.append(functools.partial(one_has_gone, worker))
            worker.dismiss(self._settings.grace)
        if not workers:
            done()


def _worker_name(first_call: RunTask) -> str:
    return f"{first_call.task}.{first_call.env['GPUHOP_ATTEMPT']}"
