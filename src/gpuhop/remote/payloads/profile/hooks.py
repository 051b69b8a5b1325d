"""These hooks connect the profile schedule to PyTorch, and keep any error of the profiling away from the script."""

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable, Optional

from ...jobdir import profiles
from . import process
from .process import torch
from .schedule import Schedule, print_message

_SIGNAL = signal.SIGURG  # Hardly used, and harmless without a handler.
_TICK_SECONDS = 0.05
_HEAD_START_SECONDS = 1.0


def attach() -> None:
    """Install the hooks, if this task is profiled."""
    if profiles.VARIABLE in os.environ:
        _Hooks().install()


class _Finalizer:
    """This object calls a function when it is freed. In thread-local storage, it does so as that thread ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


class _Hooks:
    """The hooks pass optimiser steps, timer ticks, forks and exits on to this process's `Schedule`."""

    def __init__(self) -> None:
        options = json.loads(os.environ[profiles.VARIABLE])
        folder = f"{os.environ['GPUHOP_OUT']}/{profiles.FOLDER}"
        self._new_schedule = functools.partial(Schedule, options["window"], options["stacks"], folder)
        self._schedule = self._new_schedule()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_in_hook = False
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        self._thread_local = threading.local()
        self._stepped_outside_graph: Optional[Callable[[object], None]] = None

    def install(self) -> None:
        self._count_steps()
        self._wrap_other_profilers()
        atexit.register(lambda: self._safely(self._schedule.exit))
        os.register_at_fork(after_in_child=self._forked)
        is_main = threading.current_thread() is threading.main_thread()
        if self._schedule.alarm_at and is_main and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            signal.signal(_SIGNAL, self._on_signal)
            self._safely(self._fire_alarm, None)  # A window from 0s must not miss the script's first moment.
            threading.Thread(target=self._run_timer, name="gpuhop-profile", daemon=True).start()

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        """Run an action under the lock, and never reentrantly. If it raises, report that and stop profiling."""
        if os.getpid() != self._pid:  # Just forked, and the lock may belong to a thread that is gone.
            return
        with self._lock:
            if self._schedule.is_done or self._is_in_hook:
                return
            self._is_in_hook = True
            try:
                action(*args)
            except Exception as error:
                self._schedule.is_done = True
                print_message(f"failed, and the job goes on: {type(error).__name__}: {error}")
                with contextlib.suppress(Exception):
                    self._schedule.discard()
            finally:
                self._is_in_hook = False

    def _count_steps(self) -> None:
        """Wrap the `step` of every optimiser and gradient scaler, so that steps are counted.

        PyTorch's own hooks will not do: they run inside the range that it records for the optimiser, where no step can
        end.
        """
        optimizer = torch.optim.Optimizer
        add_range = optimizer.profile_hook_step

        def add_range_and_count(step: Any) -> Any:
            self._safely(self._schedule.expect_steps)
            # PyTorch's optimisers always break a compiled graph, so one more break does no harm.
            breaks_graph = getattr(getattr(step, "__code__", None), "co_name", "") == "_use_grad"
            if breaks_graph and not self._stepped_outside_graph:
                with contextlib.suppress(Exception):
                    self._stepped_outside_graph = torch.compiler.disable(lambda optimiser: self._stepped(optimiser))
            return self._counting(add_range(step), 0, breaks_graph)

        optimizer.profile_hook_step = staticmethod(add_range_and_count)
        # A scaler leaves the optimiser out when gradients overflow, but the step has still been made.
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        scaler.step = self._counting(scaler.step, 1, breaks_graph=True)

    def _counting(self, step: Any, position: int, breaks_graph: bool) -> Any:
        """Return `step` wrapped to count its calls. `position` is the optimiser's index among the arguments."""

        @functools.wraps(step)
        def step_and_count(*args: Any, **named: Any) -> Any:
            result = step(*args, **named)
            optimiser = args[position] if len(args) > position else named.get("optimizer")
            if breaks_graph and self._stepped_outside_graph:
                self._stepped_outside_graph(optimiser)
            elif not self._is_compiling():
                self._stepped(optimiser)
            return result

        return step_and_count

    def _stepped(self, optimiser: object) -> None:
        if not self._schedule.is_done:
            self._safely(self._count, id(optimiser))

    def _count(self, optimiser: int) -> None:
        """Report a step to the schedule, unless it is nested in another or the profiler is unsafe to use here."""
        frame = sys._getframe()
        depth = sum(each.f_code.co_name == "step_and_count" for each in process.stack(frame))
        if depth <= 1 and not process.is_unsafe_to_profile(frame):
            self._schedule.stepped(optimiser)
            self._notice_thread_exit()

    def _notice_thread_exit(self) -> None:
        """Have the schedule told when this thread ends, unless it is the main thread."""
        if threading.current_thread() is not threading.main_thread() and not vars(self._thread_local):
            self._thread_local.finalizer = _Finalizer(lambda: self._safely(self._schedule.thread_ends))

    def _wrap_other_profilers(self) -> None:
        """Wrap the functions that start a PyTorch profiler, so that ours stops when the script starts its own."""

        def wrap(start: Any) -> Any:
            def stop_ours_and_start(*args: Any, **named: Any) -> Any:
                self._safely(self._schedule.stop_for_other_profiler)
                return start(*args, **named)

            return stop_ours_and_start

        for module, name in (
            ("profiler", "_prepare_profiler"),
            ("profiler", "_enable_profiler"),
            ("profiler_legacy", "_enable_profiler_legacy"),
        ):
            with contextlib.suppress(ImportError, AttributeError):
                owner = __import__(f"torch.autograd.{module}", fromlist=[name])
                setattr(owner, name, wrap(getattr(owner, name)))

    def _run_timer(self) -> None:
        """Run the timer thread, which prompts another thread whenever the schedule's alarm is due.

        It cannot record by itself, since a profiler sees only the operators of the thread that started it.
        """
        schedule, main, on_forward = self._schedule, threading.main_thread(), None
        with contextlib.suppress(Exception):
            while schedule.alarm_at and not schedule.is_done and signal.getsignal(_SIGNAL) == self._on_signal:
                # Where the main thread did nothing, another may. Such a hook would make torch.compile start again.
                has_others = threading.active_count() > 2
                if schedule.empty_windows and has_others and not on_forward and not process.compilations():
                    on_forward = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)
                if self._is_due(_HEAD_START_SECONDS if on_forward else 0.0) and not self._is_in_hook and main.ident:
                    with contextlib.suppress(AttributeError, KeyError):
                        sys.modules["torch._dynamo.eval_frame"].skip_code(self._on_signal.__code__)
                    signal.pthread_kill(main.ident, _SIGNAL)
                time.sleep(_TICK_SECONDS)
        if on_forward:
            on_forward.remove()

    def _on_forward(self, module: object, inputs: object) -> None:
        if not self._is_compiling() and self._is_due():
            self._safely(self._fire_alarm, sys._getframe())

    def _is_due(self, for_seconds: float = 0.0) -> bool:
        return time.monotonic() - for_seconds >= (self._schedule.alarm_at or float("inf"))

    def _on_signal(self, number: int, frame: Optional[FrameType]) -> None:
        # It may have interrupted a compiled function, and then torch.compile would take on what is called here.
        dynamo: Any = sys.modules.get("torch._C._dynamo.eval_frame")
        former = dynamo.set_eval_frame(None) if dynamo else None
        try:
            self._safely(self._fire_alarm, frame)
        finally:
            if dynamo:
                dynamo.set_eval_frame(former)

    def _fire_alarm(self, frame: Optional[FrameType]) -> None:
        """Fire the schedule's alarm, if it is due and the interrupted frame is a safe place for that."""
        if self._is_due() and not process.is_unsafe_to_profile(frame) and not process.is_importing(frame):
            self._schedule.alarm()
            self._notice_thread_exit()

    def _forked(self) -> None:
        """Give a forked child a schedule of its own.

        A child may train, and is then recorded by its steps. It never continues its parent's recording.
        """
        parent, self._schedule = self._schedule, self._new_schedule()
        self._pid, self._lock, self._is_in_hook = os.getpid(), threading.RLock(), False
        self._schedule.alarm_at = None
        self._schedule.is_done = parent.is_done or parent.recording is not None
        if parent.recording:
            self._inherited = parent  # Freeing it would call into a profiler whose threads are gone.
            sys.setprofile(None)
            torch.autograd._enable_record_function(False)
