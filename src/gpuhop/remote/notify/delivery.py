"""These functions send a message by mail or to a webhook, and run the command of `--on-end`."""

import base64
import html
import http.client
import json
import os
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from email.message import EmailMessage
from typing import Any, Mapping, NamedTuple, Optional

from ..jobdir import paths, starts, workspace
from ..jobdir.notifications import Attempt
from ..jobdir.spec import read_job
from ..system import formatting, login, wire
from ..system.commands import run_command, which
from ..system.errors import GpuhopError, explain_any
from .message import Message

_POST_SECONDS = 10.0
_MAIL_SECONDS = 20.0


class Failure(NamedTuple):
    """This says why a message was not sent. The reason never holds the address."""

    reason: str
    is_permanent: bool = False  # Another try from this machine would fail too.
    may_have_arrived: bool = False  # Then another try could send it twice.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, which succeeds and delivers nothing."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


@wire.endpoint
def send(address: str, message: Message) -> Optional[Failure]:
    """Send the message once, and return the failure, if there is one."""
    login.adopt()
    try:
        scheme, _, recipients = address.partition(":")
        failure = _mail(recipients, message) if scheme == "mailto" else _post(address, message)
    except (GpuhopError, OSError) as error:
        failure = Failure(explain_any(error))
    return failure._replace(reason=f"on {os.uname().nodename}, {failure.reason}") if failure else None


def with_result(attempt: Attempt, failure: Optional[Failure]) -> Attempt:
    """Return the attempt with the result of sending. A client may get through where a runner was refused."""
    if failure is None:
        return attempt._replace(is_sent=True, error=None)
    is_given_up = failure.is_permanent and not attempt.is_by_runner
    return attempt._replace(is_sent=failure.may_have_arrived, error=failure.reason, is_given_up=is_given_up)


def _post(address: str, message: Message) -> Optional[Failure]:
    # Slack and Mattermost would take <...> in a job's name for a link or a mention.
    body = json.dumps({"text": html.escape(message.text, quote=False), **message.fields}).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "gpuhop"}
    url = urllib.parse.urlsplit(address)
    credentials, _, host = url.netloc.rpartition("@")
    if credentials:
        headers["Authorization"] = "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
    try:
        request = urllib.request.Request(url._replace(netloc=host).geturl(), body, headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_POST_SECONDS).close()
    except urllib.error.HTTPError as error:
        is_permanent = 400 <= error.code < 500 and error.code not in (408, 429)
        return Failure(f"the server answered {error.code} {error.reason}", is_permanent)
    except urllib.error.URLError as error:
        words = getattr(error.reason, "strerror", None) or type(error.reason).__name__
        return Failure(f"the server cannot be reached: {words}")
    except (OSError, ValueError, http.client.HTTPException) as error:  # urllib wraps only those before the answer.
        return Failure(f"the server gave no answer: {type(error).__name__}", may_have_arrived=True)
    return None


def _mail(recipients: str, message: Message) -> Optional[Failure]:
    mail = which("mail") or which("mailx")
    sendmail = which("sendmail", f"{os.environ.get('PATH', '')}:/usr/sbin")
    if mail:  # It would take a line that begins with a tilde for a command.
        text = f" {message.text}" if message.text.startswith("~") else message.text
        done = run_command([mail, "-s", message.subject, *recipients.split(",")], _MAIL_SECONDS, f"{text}\n")
    elif sendmail:
        letter = EmailMessage()
        letter["To"], letter["Subject"] = recipients, message.subject
        letter.set_content(os.fsencode(message.text).decode(errors="replace"))
        done = run_command([sendmail, "-i", *recipients.split(",")], _MAIL_SECONDS, os.fsdecode(letter.as_bytes()))
    else:
        return Failure("there is no mail or sendmail", is_permanent=True)
    return Failure(f"{os.path.basename(mail or 'sendmail')} failed: {done.output[-300:]}") if done.code else None


@wire.endpoint
def run_on_end(folder: str, command: str, state: str, env: Mapping[str, str], patience: float) -> Optional[str]:
    """Run the command, and return how it failed, if it did. After `patience` seconds it is left to itself."""
    login.adopt()
    job = read_job(folder)
    try:
        workspace.prepare(folder, job)  # A job that never started has not unpacked its snapshot.
        workdir = workspace.workdir(folder, job)
        inherited = {name: value for name, value in os.environ.items() if name != "GPUHOP_START"}
        with open(f"{folder}/{paths.ON_END_LOG}", "wb") as log:
            code = subprocess.Popen(
                ["bash", "--norc", "-c", command],
                cwd=workdir if os.path.isdir(workdir) else folder,
                env={**inherited, **env, "GPUHOP_JOB": job.id, "GPUHOP_STATE": state},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ).wait(patience)
    except subprocess.TimeoutExpired:
        return f"it had not ended after {formatting.duration(patience)}"
    except (GpuhopError, OSError) as error:
        return explain_any(error)
    if not code:
        return None
    output = starts.log_tail(f"{folder}/{paths.ON_END_LOG}")
    return f"it failed with {formatting.exit_code(code if code > 0 else 128 - code)}" + (
        f": {output}" if output else ""
    )
