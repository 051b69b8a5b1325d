"""This module defines the command `shell`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import click

from ...features.attach import ssh_hosts, sync
from ...features.attach.connection import AttachConnection
from ...jobs import records
from ...jobs.handle import JobHandle
from ...model.options import Options
from ...remote.system.errors import GpuhopError
from ...ui import output
from .. import foreground, terminal
from ..arguments import given_options, job_argument, job_options
from ..help import GroupedCommand
from . import forward, run

_FOR_ANY_JOB = {"port", "tensorboard", "jupyter", "ssh", "detach", "json", "yes"}
_DISCONNECTED_EXIT = 255  # What ssh exits with when its connection drops.


class _WithCommand(GroupedCommand):
    """This command takes all that follows `--` as its COMMAND, since only that tells a JOB from a COMMAND."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["command"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(cls=_WithCommand)
@job_argument()
@click.option("--sync", "syncs", is_flag=True, help="First send the current code to a shell job.")
@forward.node_option
@job_options("shell")
@run.named_job
def shell(job: str | None, command: list[str], syncs: bool, node: int, named: str | None, **flags: Any) -> None:
    """Start a job and open a terminal in it, or attach to JOB. With a COMMAND, run that there instead.

    Leaving the shell that started a job ends the job, unless -d was given. A dropped connection does not.

    \b
    Examples:
      gpuhop shell --on stat -g 1 -t 2h --jupyter
      gpuhop shell train -- nvidia-smi
      gpuhop shell dev --sync -- python train.py
    """
    options = given_options(flags)
    if options.get("json") and (command or not (options.get("detach") or options.get("dry-run"))):
        raise click.UsageError("--json goes with -d, and no COMMAND.")
    if job is None:
        if syncs or node:
            raise click.UsageError("--sync and --node need a JOB.")
        _start(named, options, command)
    rejected = sorted(options.keys() - _FOR_ANY_JOB)
    if named:
        rejected.append("job")
    if rejected:
        raise click.UsageError(f"--{rejected[0]} is for a new job, so it cannot go with the JOB '{job}'.")
    if options.get("detach") and options.keys() & {"port", "tensorboard", "jupyter"}:
        raise click.UsageError("Ports last only while this command runs, so they cannot go with -d.")
    connection = AttachConnection(JobHandle(records.find(job)), node)
    if syncs:
        sync.check(connection.handle)
    forward.wait_and_attach(connection)
    if syncs:
        sync.send(connection.handle, output.say)
    _run_cancellable_session(
        connection, options, command, attaches=bool(command) or not options.get("detach"), ends_job=False
    )


def _start(named: str | None, flags: dict[str, Any], command: list[str]) -> NoReturn:
    """Submit a shell job, and attach to it unless the user only wants it started."""
    draft = run.draft_or_dry_run("shell", named, flags)
    handle, options = draft.handle, draft.options
    as_json, detaches = options.get("json", False), options.get("detach", False)
    attaches = not detaches or bool(command) or (terminal.is_present() and not as_json)
    if not (attaches or options.get("ssh")):
        run.follow_or_detach(run.submit_draft(draft), options)
    connection = AttachConnection(handle)
    run.submit_draft(draft)
    try:
        foreground.follow_until(handle, as_json, connection.try_to_open)
        _run_cancellable_session(connection, options, command, attaches, ends_job=not detaches)
    except GpuhopError as error:
        raise GpuhopError(f"{error}\n{_still_running_message(handle)}") from None


def _run_cancellable_session(
    connection: AttachConnection, options: Options, command: list[str], attaches: bool, ends_job: bool
) -> NoReturn:
    """Run a session in the job. If the job is to end with the session, a Ctrl-C cancels it."""
    handle = connection.handle
    try:
        _run_session(connection, options, command, attaches, ends_job)
    except KeyboardInterrupt:
        if not ends_job:
            raise
        foreground.cancel_or_detach(handle, False)
        foreground.wait_quietly(handle)
        raise


def _run_session(
    connection: AttachConnection, options: Options, command: list[str], attaches: bool, ends_job: bool
) -> NoReturn:
    """Set up the SSH host and the ports, then run the shell or the command, or only forward ports. Then exit."""
    handle = connection.handle
    if options.get("ssh"):
        with _errors_as_warnings() if attaches else contextlib.nullcontext():
            _add_ssh_host(connection)
    if not attaches:
        foreground.detach(handle, options.get("json", False))
    forwarder = forward.requested_tunnels(connection, options, owns_stdout=not command)
    only_serves = not (command or terminal.is_present()) and bool(forwarder.tunnels or options.get("ssh"))
    forwarder.open()
    if only_serves and not (forwarder.tunnels or options.get("ssh")):
        if ends_job:
            handle.cancel()
        sys.exit(2)
    if only_serves:
        until = "Ctrl-C" if ends_job else "the job ends, or Ctrl-C"
        output.say(f"there is no terminal, so this serves until {until}")
        foreground.follow(handle, False, is_owner=ends_job, on_status=forwarder.reconcile)
    request = {"wants": "program", "argv": command, "ends_job": ends_job}
    code = terminal.run_program(connection, request, terminal.is_present())
    _end_session(connection, code, ends_job, is_quiet=bool(command))


def _end_session(connection: AttachConnection, code: int | None, ends_job: bool, is_quiet: bool) -> NoReturn:
    """Close the connection, say what becomes of the job, and exit. `code` is None if the connection ended first."""
    handle = connection.handle
    if code is None:
        is_ending = connection.multiplexer is not None and connection.multiplexer.has_received_bye
    else:
        is_ending = ends_job
    connection.close()
    if is_ending or (code is None and handle.status_or_unknown().has_ended):
        job_code = foreground.wait_quietly(handle)
        if code is None:
            sys.exit(job_code or _DISCONNECTED_EXIT)
        sys.exit(code or job_code)
    if code is None:
        detail = f": {connection.error_output}" if connection.error_output else ""
        output.say(f"the connection dropped{detail}\n{_still_running_message(handle)}")
        sys.exit(_DISCONNECTED_EXIT)
    if not is_quiet:
        output.say(_still_running_message(handle))
    sys.exit(code)


def _still_running_message(handle: JobHandle) -> str:
    """Return the message that the job is still running, with the commands to attach to it and to end it."""
    job_id = handle.record.id
    return f"job {job_id} goes on. To attach: gpuhop shell {job_id}. To end it: gpuhop cancel {job_id}"


def _add_ssh_host(connection: AttachConnection) -> None:
    """Give the job an SSH host name, and tell the user how to use it."""
    host = ssh_hosts.add(connection.handle.record, connection.ask({"wants": "user"})["user"])
    output.say(f"the job is now the host {host}, for ssh, rsync and VS Code")
    if not ssh_hosts.is_included():
        output.say(f"once, put this line at the top of ~/.ssh/config:\n{ssh_hosts.include_line()}")


@contextlib.contextmanager
def _errors_as_warnings() -> Iterator[None]:
    """Turn an error into a warning, since the user has queued for these GPUs and can fix it from the shell."""
    try:
        yield
    except GpuhopError as error:
        output.warn(str(error))
