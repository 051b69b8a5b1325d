"""A RunPod pod's first process. Whatever happens, it ends the pod.

It travels in the request that creates the pod, so it imports nothing of gpuhop's. Its terms are in GPUHOP_TERMS.
"""

import contextlib
import glob
import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from typing import Any, Callable, Dict, List, Optional

Terms = Dict[str, Any]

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


def main() -> None:
    terms = json.loads(os.environ.pop("GPUHOP_TERMS"))
    os.environ.pop("GPUHOP_WARDEN", None)
    try:
        os.makedirs(terms["desk"], 0o700, exist_ok=True)
        threading.Thread(target=_open_ssh, args=[terms["desk"]], daemon=True).start()
        _serve(terms)
        _touch(terms["desk"] + "/ending")
    finally:
        _end_pod(terms["api"])


def _open_ssh(control_folder: str) -> None:
    with contextlib.suppress(OSError), open("/start.sh", "rb") as script:
        if b"PUBLIC_KEY" in script.read():  # RunPod's own images.
            subprocess.call(["bash", "/start.sh"], stdin=subprocess.DEVNULL)
            return
    subprocess.call(["sh", "-c", _SSHD, "sh", control_folder], stdin=subprocess.DEVNULL)


def _serve(terms: Terms) -> None:
    """A job comes only from the client, and once. So a container that is restarted cannot run it again."""
    control_folder, marks = terms["desk"], [terms["desk"] + "/running", *terms["marks"]]
    if any(map(os.path.exists, marks)):
        return
    give_up = min(terms["give_up"], time.time() + terms["patience"])
    while not os.path.exists(control_folder + "/order"):
        with contextlib.suppress(OSError):
            give_up = os.path.getmtime(control_folder + "/attended") + min(terms["patience"], 90)
        if time.time() > min(give_up, terms["deadline"]):
            return
        time.sleep(0.1)
    for mark in marks:
        _touch(mark)
    with open(control_folder + "/order", "rb") as order:
        deadline = min(terms["deadline"], json.loads(order.read().decode("latin-1"))["deadline"])
    with open(control_folder + "/log", "wb") as log:
        argv = [sys.executable, "-I", "-S", control_folder + "/runner.pyz", "pod", control_folder + "/order"]
        job = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    with contextlib.suppress(subprocess.TimeoutExpired):
        if job.wait(max(deadline - time.time(), 0)) and os.path.getsize(control_folder + "/log"):
            _touch(control_folder + "/ending")
            time.sleep(3)  # For a client to read why.


def _end_pod(api: str) -> None:
    """The pod's own key is refused in some ways and not in others. A stopped pod at least frees its GPUs."""
    pod = os.environ.get("RUNPOD_POD_ID", "")
    url = f"{api}/v2/pods/{pod}"

    def graphql(mutation: str, fields: str) -> bool:
        query = f'mutation {{ {mutation}(input: {{podId: "{pod}"}}) {fields} }}'
        return _request("POST", api + "/graphql", {"query": query})

    ways: List[Callable[[], bool]] = [
        lambda: _request("DELETE", url),
        lambda: _request("POST", url + "/action", {"action": "terminate"}),
        lambda: graphql("podTerminate", ""),
        lambda: _runpodctl("pod", "delete", pod) or _runpodctl("remove", "pod", pod),
        lambda: _request("POST", url + "/action", {"action": "stop"}),
        lambda: graphql("podStop", "{ id }"),
        lambda: _runpodctl("pod", "stop", pod) or _runpodctl("stop", "pod", pod),
    ]
    flush = threading.Thread(target=os.sync, daemon=True)
    flush.start()
    flush.join(20)
    pause = 1.0
    while True:
        if not any(way() for way in ways):
            print(CANNOT_END, flush=True)
        time.sleep(pause)
        pause = min(pause * 2, 60)


def _request(method: str, url: str, body: Optional[Dict[str, str]] = None) -> bool:
    key = os.environ.get("RUNPOD_API_KEY", "")
    headers = {"Authorization": f"Bearer {key}", "User-Agent": "gpuhop", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=15, context=_trust()) as answer:
            return b'"errors"' not in answer.read()
    except Exception:
        return False


def _trust() -> ssl.SSLContext:
    """A bare image has no certificates but those that pip brings."""
    context = ssl.create_default_context()
    for top in _CERTIFICATES:
        for bundle in glob.glob(top + "/python3*/*-packages/pip/_vendor/certifi/cacert.pem"):
            context.load_verify_locations(bundle)
    return context


def _runpodctl(*arguments: str) -> bool:
    try:
        return bool(shutil.which("runpodctl")) and not subprocess.call(["runpodctl", *arguments], timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False


def _touch(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "w").close()


if __name__ == "__main__":
    main()
