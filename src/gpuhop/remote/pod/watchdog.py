"""The watchdog is a rented instance's first process. Whatever happens, it ends the instance.

It travels in the request that creates the instance, so it imports nothing of gpuhop's.
"""

import contextlib
import glob
import json
import os
import ssl
import string
import subprocess
import sys
import threading
import time
import urllib.request
from typing import List, Mapping, NamedTuple, Sequence

CODE_VARIABLE = "GPUHOP_WATCHDOG"
CONFIG_VARIABLE = "GPUHOP_WATCHDOG_CONFIG"
CANNOT_END = "gpuhop: this pod cannot end itself. The next gpuhop command will end it"

_SSHD = """
PATH=$PATH:/usr/sbin:/sbin
command -v sshd >/dev/null || { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y openssh-server; } ||
  dnf install -y openssh-server || yum install -y openssh-server || apk add openssh
mkdir -p /run/sshd && cd "$1" && printf '%s\\n' "$PUBLIC_KEY" > keys && ssh-keygen -q -t ed25519 -N '' -f host &&
exec "$(command -v sshd)" -D -e -f /dev/null -h "$1/host" -o AuthorizedKeysFile="$1/keys" -o StrictModes=no \\
  -o PasswordAuthentication=no -o PermitRootLogin=prohibit-password -o UsePAM=yes
"""
_CERTIFICATES = ("/usr/lib", "/usr/local/lib", "/opt/*/lib", sys.prefix + "/lib")


class Step(NamedTuple):
    """A step is one way for an instance to end itself: a command, or else an HTTP request.

    ${NAME} in any of its strings stands for that variable of the instance.
    """

    argv: Sequence[str] = ()
    method: str = ""
    url: str = ""
    headers: Mapping[str, str] = {}
    body: str = ""


class Config(NamedTuple):
    """The client passes this as JSON. Times are seconds since the epoch, by the provider's clock."""

    control_folder: str
    markers: List[str]  # Files whose presence says that the instance has had its job.
    deadline: float  # When the money is spent.
    give_up: float  # When to stop waiting for a client.
    seconds_to_get_a_job: float  # The same, counted from the container's start.
    steps: Sequence[Step]


def main() -> None:
    config = Config(**json.loads(os.environ.pop(CONFIG_VARIABLE)))
    os.environ.pop(CODE_VARIABLE, None)
    try:
        os.makedirs(config.control_folder, 0o700, exist_ok=True)
        threading.Thread(target=_open_ssh, args=[config.control_folder], daemon=True).start()
        _await_and_run_job(config)
        _touch(config.control_folder + "/ending")
    finally:
        _end_instance([Step(*step) for step in config.steps])


def _open_ssh(control_folder: str) -> None:
    """Run sshd, and install it first if need be. An image's own start script would take ports, or start much else."""
    subprocess.call(["sh", "-c", _SSHD, "sh", control_folder], stdin=subprocess.DEVNULL)
    with contextlib.suppress(OSError), open("/start.sh", "rb") as script:
        if b"PUBLIC_KEY" in script.read():  # The last resort, in RunPod's own images.
            subprocess.call(["bash", "/start.sh"], stdin=subprocess.DEVNULL)


def _await_and_run_job(config: Config) -> None:
    """Wait for a job, and run it until it ends or the deadline comes.

    A job comes only from the client, and once. So a container that is restarted cannot run it again.
    """
    control_folder, marker_files = config.control_folder, [config.control_folder + "/running", *config.markers]
    if any(map(os.path.exists, marker_files)):
        return
    give_up = min(config.give_up, time.time() + config.seconds_to_get_a_job)
    while not os.path.exists(control_folder + "/order"):
        with contextlib.suppress(OSError):
            give_up = os.path.getmtime(control_folder + "/attended") + min(config.seconds_to_get_a_job, 90)
        if time.time() > min(give_up, config.deadline):
            return
        time.sleep(0.1)
    for marker_file in marker_files:
        _touch(marker_file)
    with open(control_folder + "/order", "rb") as spec_file:
        deadline = min(config.deadline, json.loads(spec_file.read().decode("latin-1"))["deadline"])
    with open(control_folder + "/log", "wb") as log:
        argv = [sys.executable, "-I", "-S", control_folder + "/runner.pyz", "pod", control_folder + "/order"]
        job = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    with contextlib.suppress(subprocess.TimeoutExpired):
        if job.wait(max(deadline - time.time(), 0)) and os.path.getsize(control_folder + "/log"):
            _touch(control_folder + "/ending")
            time.sleep(3)  # For a client to read why.


def _end_instance(steps: List[Step]) -> None:
    """Try the steps in order, again and again, until the provider ends this process."""
    flush = threading.Thread(target=os.sync, daemon=True)
    flush.start()
    flush.join(20)
    pause = 1.0
    while True:
        if not any(_run(step) if step.argv else _request(step) for step in steps):
            print(CANNOT_END, flush=True)
        time.sleep(pause)
        pause = min(pause * 2, 60)


def _run(step: Step) -> bool:
    try:
        return not subprocess.call([_expand(argument) for argument in step.argv], timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False


def _request(step: Step) -> bool:
    headers = {"User-Agent": "gpuhop", **{name: _expand(value) for name, value in step.headers.items()}}
    try:
        request = urllib.request.Request(
            _expand(step.url), _expand(step.body).encode() or None, headers, method=step.method
        )
        with urllib.request.urlopen(request, timeout=15, context=_tls_context()) as response:
            return b'"errors"' not in response.read()  # GraphQL reports a failure with status 200.
    except Exception:
        return False


def _expand(text: str) -> str:
    return string.Template(text).safe_substitute(os.environ)


def _tls_context() -> ssl.SSLContext:
    """Return a TLS context that also trusts pip's certificates, since a bare image has no others."""
    context = ssl.create_default_context()
    for top in _CERTIFICATES:
        for bundle in glob.glob(top + "/python3*/*-packages/pip/_vendor/certifi/cacert.pem"):
            context.load_verify_locations(bundle)
    return context


def _touch(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "w").close()


if __name__ == "__main__":
    main()
