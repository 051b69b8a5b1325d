"""This module defines the command `forward`, and the parts of it that `run` and `shell` share."""

import sys

import click

from ...features.attach import ssh_hosts
from ...features.attach.connection import AttachConnection
from ...features.attach.ports import Tunnel, Tunnels, tunnels_for
from ...jobs import records
from ...jobs.handle import JobHandle
from ...model import parsers
from ...model.options import Options
from ...remote.jobdir.spec import Settings
from ...remote.system.errors import GpuhopError
from ...ui import output, summary, views
from .. import terminal
from ..arguments import Function, Parsed, job_argument, json_option


def node_option(function: Function) -> Function:
    kind, text = Parsed(parsers.whole_number), "Which of the job's nodes, from 0."
    return click.option("--node", metavar="N", type=kind, default=0, help=text)(function)


@click.command()
@job_argument(required=True)
@click.argument("ports", metavar="[[LOCAL:]PORT]...", nargs=-1, type=Parsed(parsers.port))
@node_option
@click.option("--sshd", is_flag=True, hidden=True, help="Be the ProxyCommand of a job's host name.")
@json_option
def forward(job: str, ports: tuple[list[int], ...], node: int, sshd: bool, as_json: bool) -> None:
    """Forward each PORT of JOB to this machine, until the job ends or Ctrl-C. A port that is taken gets a free one.

    With no PORT: the job's own --jupyter, --tensorboard and --port.

    \b
    Examples:
      gpuhop forward train 6006
      gpuhop forward train 7000:6006 8080
    """
    connection = AttachConnection(JobHandle(records.find(job)), node)
    if sshd:
        request = {"wants": "sshd", **ssh_hosts.keys(job)}
        wait_and_attach(connection)
        sys.exit(terminal.run_program(connection, request, on_terminal=False) or 0)
    handle = connection.handle
    wanted = tunnels_for(Settings(port=ports) if ports else handle.settings(handle.status()), handle.record.origin)
    if not wanted:
        raise GpuhopError(f"job {handle.record.id} has no ports of its own. Name one, as in: gpuhop forward {job} 6006")
    wait_and_attach(connection)
    forwarder = Tunnels(connection, wanted, (lambda tunnel: None) if as_json else _show_url, output.say)
    forwarder.open()
    if not forwarder.tunnels:
        sys.exit(2)
    if as_json:
        output.show_json([{"service": t.service, "port": t.port, "local": t.local, "url": t.url} for t in wanted])
    for status in handle.watch():
        forwarder.reconcile(status)
    output.say(summary.headline(status))


def requested_tunnels(connection: AttachConnection, options: Options, owns_stdout: bool) -> Tunnels:
    """Return the tunnels that the options of `run` or `shell` ask for. With `owns_stdout`, URLs go to stdout."""
    settings = Settings(**{name: options[name] for name in ("port", "tensorboard", "jupyter") if name in options})
    wanted = tunnels_for(settings, connection.handle.record.origin)
    return Tunnels(connection, wanted, _show_url if owns_stdout else _say_url, output.say)


def _show_url(tunnel: Tunnel) -> None:
    output.say(f"{_title(tunnel)}:")
    output.show([tunnel.url])


def _say_url(tunnel: Tunnel) -> None:
    output.say(f"{_title(tunnel)}: {tunnel.url}")


def _title(tunnel: Tunnel) -> str:
    return {"jupyter": "JupyterLab", "tensorboard": "TensorBoard"}.get(tunnel.service or "", f"port {tunnel.port}")


def wait_and_attach(connection: AttachConnection) -> None:
    """Wait until a job that this command did not start can be attached to, and connect. Raise if it ends first."""
    handle = connection.handle
    view = views.View(handle, write_setup=lambda data: None)
    for status in handle.watch():
        if status.has_ended:
            raise GpuhopError(f"{summary.headline(status)}, so you cannot attach to it")
        if status.shards:
            connection.check_node(status)
        if status.needs_submit:
            handle.advance()
        elif connection.try_to_open(status):
            return
        view.announce_state(status)
