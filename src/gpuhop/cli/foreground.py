"""Stay with a job until it ends, and bring its files home."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import click

from ..jobs.handle import JobHandle
from ..model.status import Status
from ..remote.system.errors import GpuhopError, explain
from ..ui import output, summary, views


def follow(
    handle: JobHandle,
    as_json: bool,
    is_owner: bool,
    only_past_checks: bool = False,
    tend: Callable[[Status], None] = lambda status: None,
) -> NoReturn:
    """For the command that started the job, its output is shown and Ctrl-C cancels it. `tend` sees every status."""

    def has_passed_checks(status: Status) -> bool:
        tend(status)
        return only_past_checks and status.stages[0].state == "succeeded"

    view = views.choose(handle, show_output=is_owner and not (as_json or only_past_checks))
    status = _watch(handle, view, as_json, is_owner, has_passed_checks)
    if status is None:
        detach(handle, as_json)
    sys.exit(_conclude(handle, status, as_json, with_stage_log=as_json or not is_owner))


def follow_until(handle: JobHandle, as_json: bool, is_ready: Callable[[Status], bool]) -> None:
    """For the command that started the job. It exits if the job ends first."""
    if status := _watch(handle, views.View(handle), as_json, True, is_ready):
        sys.exit(_conclude(handle, status, as_json, with_stage_log=as_json))


def stay(handle: JobHandle, view: views.View, as_json: bool) -> Status:
    """For the command that started the job, and will itself say what came of it."""
    status = _watch(handle, view, as_json, True, lambda status: False)
    assert status
    return status


def see_out(handle: JobHandle) -> int:
    """Wait quietly for a job that is ending. Returns the code to exit with."""
    *_, status = handle.watch(lambda event: None, lambda status: None)
    is_home = bring_home(handle, status)
    output.say(summary.headline(status))
    return status.command_exit_code or int(not is_home)


def _watch(
    handle: JobHandle, view: views.View, as_json: bool, is_owner: bool, is_enough: Callable[[Status], bool]
) -> Status | None:
    """The job's last status, or None as soon as it is enough."""
    on_status = view.update
    if handle.record.stages:
        from ..ui.stage_logs import StageLogs

        stages = StageLogs(handle, output.write_error if is_owner and not as_json else None, output.say)

        def on_status(status: Status) -> None:
            stages.update(status)
            view.update(status)

    try:
        with _noting_ctrl_c(is_owner) as presses:
            for status in handle.watch(view.on_event, on_status):
                if not status.needs_submit:
                    view.tell(status)
                elif not presses:
                    presses += _advance(handle, is_owner)
                if not presses and is_enough(status):
                    return None
                if presses and not status.has_ended:
                    presses.clear()
                    view.close()
                    interrupted(handle, as_json)
    except KeyboardInterrupt:
        if is_owner and handle.record.target.kind in ("runpod", "modal"):
            output.say(f"job {handle.record.id} may still be billing. To stop it: gpuhop cancel {handle.record.id}")
        raise
    except BrokenPipeError:
        output.say(f"job {handle.record.id} goes on. To stop it: gpuhop cancel {handle.record.id}")
        raise
    finally:
        view.close()
    return status


def _conclude(handle: JobHandle, status: Status, as_json: bool, with_stage_log: bool) -> int:
    is_home = bring_home(handle, status)
    if status.starts and not status.stage:
        from ..ui import traces

        traces.summarise(handle, status, as_json)
    output.say(summary.ending(handle, status, with_stage_log))
    if as_json:
        output.show_json(status.to_json())
    return status.command_exit_code or int(not is_home)


def detach(handle: JobHandle, as_json: bool) -> NoReturn:
    """Say what there is to say of a job that will not be followed."""
    view = views.View(handle, write_setup=lambda data: None)
    status = handle.status_or_unknown(view.on_event)
    view.tell(status)
    if status.has_ended:
        output.say(summary.headline(status))
    if as_json:
        output.show_json(status.to_json())
    else:
        output.show([handle.record.id])
    sys.exit(0)


def interrupted(handle: JobHandle, as_json: bool) -> None:
    """Cancel the job. If it is on another machine, offer to leave it running instead."""
    job_id = handle.record.id
    if handle.record.target.kind != "local" and sys.stdin.isatty():
        question = f"\nCancel job {job_id}, or detach and leave it running?"
        choices = click.Choice(["c", "d", "cancel", "detach"], case_sensitive=False)
        if click.prompt(f"{question} [c/d]", "c", type=choices, show_choices=False, err=True).startswith("d"):
            output.say(f"job {job_id} goes on. To follow it again: gpuhop wait {job_id}")
            detach(handle, as_json)
    output.say(f"cancelling job {job_id}")
    handle.stop()


def _advance(handle: JobHandle, is_owner: bool) -> list[int]:
    """That can take long and spends money, so Ctrl-C acts at once. Returns the press, if there was one."""
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        handle.advance()
    except KeyboardInterrupt:
        if not is_owner:
            raise
        return [signal.SIGINT]
    signal.signal(signal.SIGINT, former)
    return []


@contextlib.contextmanager
def _noting_ctrl_c(is_wanted: bool) -> Iterator[list[int]]:
    """The first Ctrl-C is only noted, so that it cannot cut a journal's reading in two. The second interrupts."""
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
        presses.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    former = signal.signal(signal.SIGINT, note) if is_wanted else signal.getsignal(signal.SIGINT)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, former)


def bring_home(handle: JobHandle, status: Status) -> bool:
    if not status.starts or status.stage:
        return True
    from .commands import fetch

    try:
        return not fetch.bring_home(handle, None, None, is_unasked=True)["missed"]
    except (GpuhopError, OSError) as error:
        why = explain(error) if isinstance(error, OSError) else error
        output.warn(f"the job's files did not all come home: {why}\nTo try again: gpuhop fetch {handle.record.id}")
        return False
