"""Decide when to record: by the optimiser's steps, or failing those by the clock."""

import contextlib
import os
import threading
import time
from typing import Any, Optional, Sequence, Set

from ...system import files, formatting
from . import process
from .recording import Recording

_STEPS = (5, 9)
_SECONDS = (5.0, 7.0)
_SECONDS_TO_WAIT_FOR_A_STEP = 120.0
_STEPS_AFTER_COMPILING = 2
_MAX_STEPS_OF_DELAY = 50
_MAX_RESTARTS = 3
_MAX_EMPTY_WINDOWS = 8


class Schedule:
    """A schedule starts, stops and saves the recording of one process, as the hooks report events to it."""

    def __init__(self, window: Sequence[Any], with_stacks: bool, folder: str) -> None:
        self._unit = window[0] if window else None
        steps: Sequence[int] = window[1:] if self._unit == "steps" else _STEPS
        seconds: Sequence[float] = window[1:] if self._unit == "seconds" else _SECONDS
        (self._first, self._last), (self._from, self._to) = steps, seconds
        self._with_stacks = with_stacks
        self._folder = folder
        self._began = time.monotonic()
        self.is_done = False
        self.recording: Optional[Recording] = None
        self.alarm_at: Optional[float] = None if self._unit == "steps" else self._began + self._from
        self._steps = 0
        self._leader: Optional[int] = None
        self._followers: Set[int] = set()
        self._compilations = 0
        self._delay = 0  # In steps, for compilation.
        self._restarts = 0
        self.empty_windows = 0

    def expect_steps(self) -> None:
        """Postpone the alarm, since an optimiser exists. The clock now matters only if its steps cannot be seen."""
        if self._unit is None and self.alarm_at and not self.recording:
            self.alarm_at = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_STEP

    def stepped(self, optimiser: int) -> None:
        """Handle a step of the optimiser with that `id`."""
        if (self.recording and self.recording.thread != threading.get_ident()) or not self._ends_a_step(optimiser):
            return
        self._steps += 1
        if self.recording:
            self.recording.end_step()
        if self._unit != "seconds":
            self._follow_steps()
        if self.recording and self.recording.has_begun:
            self.recording.begin_step(self._steps + 1)

    def alarm(self) -> None:
        """Start or end a recording by the clock. This is called at `alarm_at`, on a thread that may do the work."""
        if self.recording and self.recording.thread != threading.get_ident():
            return
        length = self._to - self._from
        if process.is_helper():
            self.alarm_at = time.monotonic() + 0.5  # It may yet become a rank.
        elif not self.recording:
            self._has_compiled()
            self.recording = Recording(self._with_stacks, is_by_steps=False)
            self.recording.begin()
            self.alarm_at = time.monotonic() + length
        elif self._has_compiled() and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self.discard()
            self.alarm_at = time.monotonic() + length
        elif self._save(f"{formatting.duration(length)}, up to {self._age()} after the import of PyTorch,"):
            self.alarm_at, self.is_done = None, self._unit == "seconds"
        else:  # It is loading, or waiting for other threads or processes.
            self.empty_windows += 1
            has_tries = self.empty_windows < _MAX_EMPTY_WINDOWS
            self.alarm_at = time.monotonic() + length * 2**self.empty_windows if has_tries else None

    def stop_for_other_profiler(self) -> None:
        """Stop profiling, since the script is starting a profiler and PyTorch allows only one at a time."""
        self._cut_short("the script started a profiler of its own")

    def thread_ends(self) -> None:
        """Stop a recording of this thread. A profiler that outlives its thread crashes the process at exit."""
        if self.recording and self.recording.thread == threading.get_ident():
            self._cut_short("its thread ended")

    def exit(self) -> None:
        """Save what has been recorded as the script exits, or say why nothing was."""
        script = os.path.basename(process.script())
        if self.recording or not (process.is_helper() or files.list_folder(self._folder)):
            self._cut_short(f"{script} ended", f"{script} {self._why_too_early()}")

    def discard(self) -> None:
        recording, self.recording = self.recording, None
        if recording and recording.thread == threading.get_ident():
            recording.end()

    def _ends_a_step(self, optimiser: int) -> bool:
        """Tell whether this optimiser's step counts. The first one does, until another steps twice without it."""
        if self._leader not in (None, optimiser) and optimiser not in self._followers:
            self._followers.add(optimiser)
            return False
        self._leader, self._followers = optimiser, set()
        return True

    def _follow_steps(self) -> None:
        """Prepare, begin or save the recording by the step count. Compilation postpones the window."""
        self.alarm_at = None
        if self._has_compiled() and self._delay < _MAX_STEPS_OF_DELAY and self._restarts < _MAX_RESTARTS:
            delay = self._steps + _STEPS_AFTER_COMPILING + 1 - self._first
            if delay > self._delay:
                self._delay = delay
                if self.recording is not None:
                    self._restarts += 1
                self.discard()
                return
        if self.recording and not self.recording.is_by_steps:
            self.discard()  # The next session waits a step, so that no open range spans both.
            self._delay = max(self._delay, self._steps + 2 - self._first)
            return
        to_go = self._first + self._delay - 1 - self._steps
        if to_go <= 1 and not self.recording:  # A step ahead, since the GPU's tracer is slow at first.
            self.recording = Recording(self._with_stacks, is_by_steps=True)
        if to_go <= 0 and self.recording and not self.recording.has_begun:
            self.recording.begin()
        if self._steps >= self._last + self._delay:
            remark = ""
            if self._delay and self._compilations:
                is_endless = self._delay >= _MAX_STEPS_OF_DELAY or self._restarts >= _MAX_RESTARTS
                remark = ", though torch.compile keeps compiling" if is_endless else ", after compilation"
            self.is_done = True
            self._save(self._recorded_steps() + remark)

    def _has_compiled(self) -> bool:
        """Tell whether torch.compile has done any work since the last call."""
        before, self._compilations = self._compilations, process.compilations()
        return before != self._compilations

    def _recorded_steps(self) -> str:
        assert self.recording and self.recording.first_step
        first = self.recording.first_step
        return f"step {first}" if first == self._steps else f"steps {first} to {self._steps}"

    def _cut_short(self, event: str, why_nothing: Optional[str] = None) -> None:
        """Stop profiling because of `event`, and save the recording if it holds anything useful."""
        self.is_done, recording = True, self.recording
        if recording and recording.thread != threading.get_ident():
            why_nothing = f"{event} while another thread was being recorded"
        elif recording and (recording.whole_steps or not recording.is_by_steps):
            what = self._recorded_steps() if recording.is_by_steps else "part of its window"
            if self._save(what, f". Then {event}"):
                return
        self.discard()
        print_message(f"recorded nothing: {why_nothing or event}")

    def _why_too_early(self) -> str:
        """Return why nothing was recorded and what to try, as a sentence that follows the script's name."""
        if self._steps and self._unit != "seconds":
            text = f"ended after {formatting.count(self._steps, 'step')}, and the window began at step "
            text += f"{self._first + self._delay}"
            if self._delay and self._compilations:
                text += ", after compilation"
            window = f"{max(2, self._steps - 2)}..{self._steps}" if self._steps > 1 and not self._delay else "0s..1m"
            return f"{text}. Try --profile-window {window}"
        if self._unit == "steps":
            return "made no step with an optimiser. Give --profile-window a time, such as 5s..7s"
        if self.empty_windows or self.recording:
            return (
                "ran no PyTorch operator in the window, or only on other threads. Choose another with --profile-window"
            )
        return f"ended {self._age()} after importing PyTorch, before the window. Try --profile-window 0s..2s"

    def _age(self) -> str:
        return formatting.duration(time.monotonic() - self._began)

    def _save(self, what: str, remark: str = "") -> bool:
        """End and save the recording, and tell whether there was anything to save."""
        recording, self.recording = self.recording, None
        assert recording
        recording.end()
        try:
            name = recording.save(self._folder)
        except FileExistsError as error:
            print_message(f"keeps {error}, which an earlier script of this task recorded")
            return True
        if name:
            print_message(f"recorded {what} in $GPUHOP_OUT/{os.path.basename(self._folder)}/{name}{remark}")
        return name is not None


def print_message(text: str) -> None:
    """Print a message to descriptor 2. The script may have replaced `sys.stderr`, or be writing to it."""
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"gpuhop: --profile {text}\n"))
