"""An observer is told what happens to a job while a `JobHandle` watches or follows it."""

from collections.abc import Callable

from ..model.status import Status
from ..remote.system.files import Json


class Observer:
    """This base class ignores everything."""

    def on_event(self, event: Json) -> None:
        """Take an event of the job's journal."""

    def update(self, status: Status) -> None:
        """Take a status that has just been read. This may read the job folder, and a lost connection is retried."""

    def around_submit(self, submit: Callable[[], None]) -> None:
        """Call `submit`, which submits the next stage or a requeue. It can take long, and may spend money."""
        submit()
