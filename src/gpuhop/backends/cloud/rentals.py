"""Create a pod at most once, and keep a file for it until it is certainly gone."""

import base64
import contextlib
import json
import os
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ...model import notices
from ...model.target import Target
from ...remote.jobdir import submissions
from ...remote.jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT, control_folder
from ...remote.pod import watchdog
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from ...transport.home import home, rentals
from ...transport.keys import make_key
from ...transport.rpc import Command
from ..pods.connection import PodConnection
from .runpod.api import Api, NoAnswer, Refused
from .runpod.catalog import Offer, Volume, cloud, volumes

MOUNT = "/workspace"
ROOT = f"{MOUNT}/gpuhop"
STOPPED = ("EXITED", "ERROR", "TERMINATED")
DISK_RATE_PER_GB = 0.10 / 730

_NO_STOCK = "There are no longer any instances available"
_TIMEOUT_SECONDS = 300.0  # From the container's start until it is given its job.
# The last lines end a pod in which the warden cannot run.
_BOOT = f"""
guard() {{ ({FIND_PYTHON}); }}
set -- -c 'import base64, os, zlib; exec(zlib.decompress(base64.b64decode(os.environ["GPUHOP_WARDEN"])))'
guard "$@"
[ $? = {NO_PYTHON_EXIT} ] && timeout 120 sh -c 'apt-get update && apt-get install -y python3' >/dev/null 2>&1 &&
  guard "$@"
echo 'gpuhop: this image has no Python 3.6 or later'
url="$GPUHOP_API/v2/pods/$RUNPOD_POD_ID" key="Authorization: Bearer $RUNPOD_API_KEY"
while sleep 3; do
  curl -fsS -X DELETE -H "$key" "$url" || wget -qO- --method=DELETE --header="$key" "$url" ||
    runpodctl pod delete "$RUNPOD_POD_ID" || runpodctl remove pod "$RUNPOD_POD_ID" || sleep 30
done >/dev/null 2>&1
"""


class SoldOut(GpuhopError):
    pass


class InstanceRequest(NamedTuple):
    name: str
    image: str
    volume: str | None
    budget: float
    marks: list[str]  # Files on the volume by which a restarted container knows that it has had its job.


class Rental(NamedTuple):
    """Written before a pod is asked for."""

    name: str
    target: Json
    folder: str | None  # The mirror of its job. None for a pod that only serves the client.
    renter: Json
    time: float
    is_unclear: bool = True  # Whether a pod of this name may yet turn up.


def rental(name: str) -> Rental | None:
    with contextlib.suppress(FileNotFoundError):
        return files.known_fields(Rental, files.read_json(f"{rentals()}/{name}.json"))
    return None


def open_rental(name: str, target: Target, folder: str | None) -> None:
    _save(Rental(name, target._asdict(), folder, submissions.identity(), time.time()))


def close_rental(name: str, even_if_unclear: bool = False) -> None:
    found = rental(name)
    if found and (even_if_unclear or not found.is_unclear):
        for path in (f"{rentals()}/{name}.json", _known_hosts(name)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _save(found: Rental) -> None:
    os.makedirs(rentals(), exist_ok=True)
    files.write_atomically(f"{rentals()}/{found.name}.json", files.pack(found._asdict()))


def disk(target: Target, offer: Offer) -> int:
    """In GB. A CPU pod's is limited by its CPUs."""
    asked = round(target.settings.get("disk", 50 << 30) / (1 << 30)) or 1
    return min(asked, 10 * offer.hardware["cpu"]["vcpuCount"]) if "cpu" in offer.hardware else asked


def boot_time(target: Target) -> float:
    return float(target.settings.get("boot_time", 900.0))


def paid_seconds(budget: float, rate: float, disk_gb: int) -> float:
    """Less what it takes to end the pod."""
    seconds = 3600 * budget / (rate + disk_gb * DISK_RATE_PER_GB)
    return seconds - min(10.0, seconds / 10)


def rent(api: Api, target: Target, wanted: InstanceRequest, offers: list[Offer]) -> Json:
    """The first offer that can be had. The rental must be open."""
    refusal, was_unclear = "it is sold out", False
    try:
        for offer in offers:
            try:
                return api.create("pods", _body(api, target, wanted, offer))
            except Refused as error:
                if error.status not in (400, 403):
                    advice = ". It wants an hour's credit for a pod" if error.status == 402 else ""
                    raise GpuhopError(f"{error}{advice}") from None
                refusal = str(error)
            except NoAnswer:  # Never repeated: a pod that is not listed may yet be.
                was_unclear = True
                if found := look_for(api, lambda: named(api, wanted.name)):
                    return found
                raise
        raise (SoldOut if _NO_STOCK in refusal or not offers else GpuhopError)(refusal)
    except KeyboardInterrupt:
        was_unclear = True  # Should a second Ctrl-C end the search.
        was_unclear = not _end_if_it_comes(api, wanted.name)
        raise
    finally:
        if (opened := rental(wanted.name)) and not was_unclear:
            _save(opened._replace(is_unclear=False))


def _end_if_it_comes(api: Api, name: str) -> bool:
    """RunPod may carry out a request that was interrupted. Return whether its pod came, and has been ended."""
    notices.say("RunPod has been asked for a pod already; waiting for it, in order to end it")
    is_ended = False
    try:
        with contextlib.suppress(GpuhopError):
            if pod := look_for(api, lambda: named(api, name)):
                api.terminate(pod["id"])
                is_ended = True
    finally:
        if not is_ended:
            notices.say(
                f"warning: the pod {name} may yet start, and bill. It ends itself when it is given no job, and the "
                "next gpuhop command ends it too: gpuhop ls"
            )
    return is_ended


def named(api: Api, name: str) -> list[Json]:
    return [pod for pod in api.list("pods", "pods") if pod["name"] == name]


def look_for(api: Api, find: Callable[[], list[Json]]) -> Json | None:
    """After an unclear answer. What was made may take a while to be listed."""
    until, pause = time.monotonic() + api.timeout / 2, 0.5
    while not (found := find()) and time.monotonic() < until:
        time.sleep(pause)
        pause *= 1.5
    return found[0] if found else None


def ensure_volume(api: Api, volume: Volume) -> Volume:
    def find() -> list[Json]:
        return [each._asdict() for each in volumes(api) if each.name == volume.name]

    if volume.id:
        return volume
    if found := find():
        return Volume(**found[0])
    try:
        made = api.create(
            "network-volumes", {"name": volume.name, "size": volume.size, "dataCenter": volume.datacenter}
        )
    except NoAnswer as error:
        made = look_for(api, find) or {}
        if not made:
            raise GpuhopError(f"the volume could not be created, and nothing was rented. {error}") from None
    notices.say(f"created the volume {volume.describe()}. gpuhop never deletes it")
    return volume._replace(id=made["id"])


def await_ssh(
    api: Api, target: Target, name: str, pod: Json, may_wait: Callable[[], bool]
) -> tuple[PodConnection, Json]:
    """Return a session in the pod, and its address."""
    pod_id, limit = pod["id"], boot_time(target)
    until, pause, why = time.time() + limit, 0.2, "it did not come up"
    current: Json | None = pod
    while current and current["status"] not in STOPPED and time.time() < until and may_wait():
        if way_in := connector(target, name, current):
            connection = PodConnection(way_in, name, ROOT)
            try:
                connection.phase()
                return connection, address(current)
            except Unreachable as error:
                why = str(error)
        else:
            why = f"it is {current['status'].lower()}, and has no public address"
        time.sleep(pause := min(pause * 1.3, 5.0))
        with contextlib.suppress(NoAnswer):
            current = api.pod(pod_id)
    if current is None:
        raise GpuhopError("the pod ended itself before it could be reached. Does its image have Python 3 and sshd?")
    said = " / ".join(api.log_tail(pod_id, 3))
    raise GpuhopError(
        f"the pod could not be reached within {formatting.duration(limit)}: {why}"
        + f". Its log ends: {said}" * bool(said)
    )


def address(pod: Json) -> Json:
    """Return what `connector` needs of a pod that was asked for by its id."""
    return {"id": pod.get("id"), "ssh": pod.get("ssh")}


def connector(target: Target, name: str, pod: Json) -> Command | None:
    """Direct SSH, once its port is mapped. The host's key is taken at first sight, and held to from then on."""
    direct = (pod.get("ssh") or {}).get("direct")
    if not direct:
        return None
    options = {
        "IdentityFile": f'"{_private_key()}"',
        "UserKnownHostsFile": f'"{_known_hosts(name)}"',
        "HostKeyAlias": name,
        "StrictHostKeyChecking": "accept-new",
        "IdentitiesOnly": "yes",
        "BatchMode": "yes",
        "ControlPath": "none",
        "RemoteCommand": "none",
        "RequestTTY": "no",
        "ClearAllForwardings": "yes",
        "ForwardAgent": "no",
        "ConnectTimeout": 10,
        "ServerAliveInterval": 5,
        "LogLevel": "ERROR",
    }
    flags = [*target.settings.get("ssh_args", []), *(f"-o{key}={value}" for key, value in options.items())]
    argv = ["ssh", *flags, "-p", str(direct["port"]), "-l", direct["username"], "--", direct["host"]]
    return Command(f"the pod {pod['id']}", argv)


def _body(api: Api, target: Target, wanted: InstanceRequest, offer: Offer) -> Json:
    now, config, size = time.time() + api.skew, target.settings, disk(target, offer)
    terms = {
        "api": api.url,
        "desk": control_folder(wanted.name),
        "marks": wanted.marks,
        "deadline": now + paid_seconds(wanted.budget, offer.rate, size),
        "give_up": now + boot_time(target),
        "patience": min(boot_time(target), _TIMEOUT_SECONDS),
    }
    env = {
        "PUBLIC_KEY": files.read_bytes(f"{_private_key()}.pub").decode().strip(),
        "GPUHOP_API": api.url,
        "GPUHOP_TERMS": json.dumps(terms),
        "GPUHOP_WARDEN": base64.b64encode(zlib.compress(files.read_bytes(watchdog.__file__))).decode(),
    }
    optional = {
        "dataCenterIds": offer.datacenter and [offer.datacenter],
        "mounts": wanted.volume and {"network": [{"volumeId": wanted.volume, "path": MOUNT}]},
        "registry": config.get("registry"),
    }
    return {
        "name": wanted.name,
        "image": wanted.image,
        "cloud": cloud(config).upper() if "gpu" in offer.hardware else "SECURE",
        "disk": size,
        "ports": ["22/tcp"],
        "env": env,
        "entrypoint": ["sh", "-c"],
        "cmd": [_BOOT],
        **offer.hardware,
        **{key: value for key, value in optional.items() if value},
    }


def _known_hosts(name: str) -> str:
    return f"{home()}/ssh/{name}.known"


def _private_key() -> str:
    """gpuhop's own, so that the account's keys are left alone."""
    path = f"{home()}/ssh/key/runpod"
    if not os.path.exists(path):
        tmp = f"{home()}/ssh/.{os.urandom(4).hex()}"
        os.makedirs(tmp, 0o700)
        make_key(f"{tmp}/runpod")
        with contextlib.suppress(OSError):  # Another command was quicker.
            os.rename(tmp, os.path.dirname(path))
    return path
