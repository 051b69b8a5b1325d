"""A `Memory` books one GPU's memory, or a host's, for the tasks that run and for those about to."""

from collections import deque
from typing import Collection, Deque, Dict, List, Optional

from .peaks import Parameters, Peak, Peaks
from .readings import MemoryReading

_USABLE = 0.97
_FOREIGN_READINGS = 4
_FADING = 0.95  # So that a guess which is too high does not last.


class _Booking:
    """This is what is known of one running task's memory."""

    def __init__(self, task: int, parameters: Parameters) -> None:
        self.task = task
        self.parameters = parameters
        # Its peak so far lies between these. They differ where only the sum of all tasks can be read.
        self.at_least = 0.0
        self.at_most = 0.0


class Memory:
    """Each task counts at the peak of tasks like it, or at its own if that is higher. With no readings, all fit."""

    def __init__(self, peaks: Peaks) -> None:
        self._peaks = peaks
        self._bookings: Dict[int, _Booking] = {}  # By slot.
        self._workers: Dict[int, float] = {}  # By slot: what each holds, also between calls.
        self._total: Optional[float] = None
        # What is not the tasks'. The least of these counts, since a reading misplaces a task that starts or ends in it.
        self._foreign: Deque[float] = deque(maxlen=_FOREIGN_READINGS)

    @property
    def running(self) -> List[Peak]:
        return [Peak(each.parameters, each.at_least) for each in self._bookings.values()]

    @property
    def total(self) -> float:
        return self._total or 0.0

    def is_unused_by(self, slot: int) -> bool:
        """Tell whether readings show that the task on a slot has held none of it."""
        return self._total is not None and not self._bookings[slot].at_most

    def start(self, slot: int, task: int, parameters: Parameters) -> None:
        booking = self._bookings[slot] = _Booking(task, parameters)
        booking.at_least = booking.at_most = self._workers.get(slot, 0.0)

    def end(self, slot: int, is_complete: bool) -> None:
        """Free a task's booking. Only a task that has run to its end has shown its peak."""
        booking = self._bookings.pop(slot)
        if is_complete and booking.at_most:
            guess = min(_FADING * self._peaks.expected(booking.parameters), booking.at_most)
            self._peaks.add(Peak(booking.parameters, max(guess, booking.at_least)))

    def forget_worker(self, slot: int) -> None:
        self._workers.pop(slot, None)

    def forget_readings(self) -> None:
        self._total = None

    def read(self, reading: MemoryReading, idle_workers: Collection[int] = ()) -> None:
        """Take in a reading. The slots of the `idle_workers` matter only if it does not tell processes apart."""
        self._total = reading.total
        if reading.by_slot is None:
            self._share_out(reading.used, idle_workers)
            return
        self._foreign.append(max(reading.used - sum(use.megabytes for use in reading.by_slot), 0.0))
        self._workers = {use.slot: use.megabytes for use in reading.by_slot if use.task is None}
        for use in reading.by_slot:
            booking = self._bookings.get(use.slot)
            if booking and use.task in (None, booking.task):
                booking.at_least = max(booking.at_least, use.megabytes)
                booking.at_most = max(booking.at_most, use.megabytes)

    def room(self, parameters: Parameters, slots: List[int]) -> int:
        """Return on how many of these idle slots, at once, a task with those parameters would fit."""
        if self._total is None:
            return len(slots)
        booked = dict(self._workers)
        for slot, booking in self._bookings.items():
            booked[slot] = max(booking.at_least, self._peaks.expected(booking.parameters))
        free = _USABLE * self._total - min(self._foreign) - sum(booked.values())
        expected = self._peaks.expected(parameters)
        for count, held in enumerate(sorted((booked.get(slot, 0.0) for slot in slots), reverse=True)):
            free -= max(expected - held, 0.0)
            if free < 0:
                return count
        return len(slots)

    def _share_out(self, used: float, idle_workers: Collection[int]) -> None:
        """Divide what is used evenly among tasks and workers, apart from what was used before they began."""
        known = list(self._foreign) or [0.0 if self._bookings else used]
        self._foreign.append(min(used, *known))
        of_tasks = used - self._foreign[-1]
        share = of_tasks / max(len(self._bookings) + len(idle_workers), 1)
        self._workers = dict.fromkeys(idle_workers, share)
        for booking in self._bookings.values():
            booking.at_least = max(booking.at_least, share)
            booking.at_most = max(booking.at_most, of_tasks)
