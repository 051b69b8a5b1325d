"""The steps that a first submission and a resume share."""

import os
from collections.abc import Callable

from ..backends.base import Backend, Plan
from ..formats.errors import GpuhopError
from ..formats.files import known_fields
from ..formats.request import Job, Settings, Submission
from ..model.status import Record
from ..transport import Unreachable


class Unclear(GpuhopError):
    """The job may have been submitted, so its record must stay."""

    def __init__(self, record: Record, why: object) -> None:
        super().__init__(
            f"it is unclear whether job {record.id} was submitted: {why}\n"
            f"Do not submit it again. `gpuhop status {record.id}` will tell, and if it is lost, "
            f"`gpuhop resume {record.id}` submits it"
        )


def read_secrets(settings: Settings) -> dict[str, str]:
    if unset := [name for name in settings.secrets if not os.environ.get(name)]:
        raise GpuhopError(f"--secret {unset[0]}: that variable is not set. Export it first")
    return {name: os.environ[name] for name in settings.secrets}


def plan(backend: Backend, record: Record, job: Job, submission: Submission, warn: Callable[[str], None]) -> Plan:
    container, advice = None, []
    if submission.settings.image:
        from ..host import images

        found = backend.transport.call(images.resolve, record.folder, job._asdict(), submission.settings._asdict())
        submission = submission._replace(settings=known_fields(Settings, found["settings"]))
        container, advice = found["command"], found["advice"]
    made = backend.plan(record, job, submission)._replace(container=container)
    for warning in advice + made.advice:
        warn(warning)
    return made


def pull_image(backend: Backend, record: Record, made: Plan, say: Callable[[str], None]) -> None:
    if made.submission.settings.image:
        from ..host import images

        settings = made.submission.settings._asdict()
        if not backend.transport.call(images.is_pulled, record.folder, settings):
            say(f"pulling {settings['image']} on {record.target.name}, once")
            backend.transport.call(images.pull, record.folder, settings)


def submit(backend: Backend, record: Record, made: Plan, force: bool) -> None:
    secrets, token = read_secrets(made.submission.settings), os.urandom(8).hex()
    try:
        doubt = backend.submit(record, made, secrets, force, token)
    except Unreachable:
        try:  # The token makes this a no-op if the first request arrived.
            doubt = backend.submit(record, made, secrets, force, token)
        except Unreachable as error:
            raise Unclear(record, error) from None
    if doubt:
        raise Unclear(record, doubt)
