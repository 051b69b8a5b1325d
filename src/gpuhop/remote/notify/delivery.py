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
from typing import Any, Mapping, Optional

from ..jobdir import paths, starts, workspace
from ..jobdir.spec import read_job
from ..system import formatting, login, wire
from ..system.commands import run_command, which
from ..system.errors import GpuhopError, explain_any
from .message import Message

NO_MAIL_PROGRAM = "there is no mail or sendmail"

_POST_SECONDS = 5.0
_MAIL_SECONDS = 20.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, which succeeds and delivers nothing."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


@wire.endpoint
def send(address: str, message: Message) -> Optional[str]:
    """Send the message once, and return why that failed, if it did. The reason never holds the address."""
    login.adopt()
    try:
        error = _mail(address[len("mailto:") :], message) if address.startswith("mailto:") else _post(address, message)
    except (GpuhopError, OSError) as failure:
        error = explain_any(failure)
    return error and f"on {os.uname().nodename}, {error}"


def _post(address: str, message: Message) -> Optional[str]:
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
        return f"the server answered {error.code} {error.reason}"
    except urllib.error.URLError as error:
        return f"the server cannot be reached: {getattr(error.reason, 'strerror', None) or type(error.reason).__name__}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"the server gave no answer: {type(error).__name__}"
    return None


def _mail(recipients: str, message: Message) -> Optional[str]:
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
        return NO_MAIL_PROGRAM
    return f"{os.path.basename(mail or 'sendmail')} failed: {done.output[-300:]}" if done.code else None


@wire.endpoint
def run_on_end(folder: str, command: str, state: str, env: Mapping[str, str], patience: float) -> Optional[str]:
    """Run the command, and return how it failed, if it did. After `patience` seconds it is left to itself."""
    login.adopt()
    job = read_job(folder)
    try:
        if not job.inherits_at_start:  # A job that never started has not unpacked its snapshot.
            workspace.prepare(folder, job)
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
