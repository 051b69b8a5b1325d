"""These functions create an instance or a volume at most once, even if the request gets no answer."""

import base64
import contextlib
import json
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from ...model.log import log
from ...remote.jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT, control_folder
from ...remote.pod import watchdog
from ...remote.system import files
from ...remote.system.backoff import wait_until
from ...remote.system.errors import GpuhopError
from ..pods import request as pod_request
from . import rentals, ssh
from .provider import Boot, Instance, InstanceRequest, Offer, OfferRefused, Provider, SoldOut, Unanswered, Volume

Found = TypeVar("Found")

_SECONDS_TO_GET_A_JOB = 300.0  # From the container's start.
_BOOT = f"""
watchdog() {{ ({FIND_PYTHON}); }}
set -- -c 'import base64, os, zlib; exec(zlib.decompress(base64.b64decode(os.environ["{watchdog.CODE_VARIABLE}"])))'
watchdog "$@"
[ $? = {NO_PYTHON_EXIT} ] && timeout 120 sh -c 'apt-get update && apt-get install -y python3' >/dev/null 2>&1 &&
  watchdog "$@"
echo 'gpuhop: this image has no Python 3.6 or later'
"""


def rent(provider: Provider, request: InstanceRequest, offers: list[Offer]) -> Instance:
    """Create an instance from the first offer that is accepted. Its rental file must exist already."""
    refusals: list[OfferRefused] = []
    may_still_appear = False
    try:
        for offer in offers:
            try:
                return provider.create(request, offer, _boot(provider, request, offer))
            except OfferRefused as error:
                refusals.append(error)
            except Unanswered:  # Never retried: the instance may exist before it is listed.
                may_still_appear = True
                if found := _find_soon(provider, lambda: named(provider, request.name, request.given_up)):
                    return found
                raise
        # If any was sold out, waiting may help, whatever the others said.
        sold_out = [error for error in refusals if isinstance(error, SoldOut)]
        raise (sold_out or refusals or [SoldOut("it is sold out")])[-1]
    except KeyboardInterrupt:
        may_still_appear = True  # In case a second Ctrl-C interrupts the search.
        may_still_appear = not _terminate_if_created(provider, request)
        raise
    finally:
        if not may_still_appear:
            rentals.mark_answered(request.name)


def named(provider: Provider, name: str, but: Sequence[str] = ()) -> list[Instance]:
    """Return the account's instances that have this name, apart from those with the ids in `but`."""
    return [instance for instance in provider.instances() if instance.name == name and instance.id not in but]


def paid_seconds(provider: Provider, budget: float, rate: float, disk_gb: int) -> float:
    """Return how long a budget lasts, less the time that it takes to end the instance."""
    seconds = 3600 * budget / (rate + provider.disk_rate(disk_gb))
    return seconds - min(10.0, seconds / 10)


def ensure_volume(provider: Provider, volume: Volume) -> Volume:
    """Return the volume with its id, and create it first if it does not exist."""

    def find() -> list[Volume]:
        return [each for each in provider.volumes() if each.name == volume.name]

    if volume.id:
        return volume
    if found := find():
        return found[0]
    try:
        volume = volume._replace(id=provider.create_volume(volume))
    except Unanswered as error:
        made = _find_soon(provider, find)
        if made is None:
            raise GpuhopError(f"the volume could not be created, and nothing was rented. {error}") from None
        volume = made
    log.info(f"created the volume {volume.describe()}. gpuhop never deletes it")
    return volume


def _find_soon(provider: Provider, find: Callable[[], list[Found]]) -> Found | None:
    """Look for what an unanswered request may have made, which can take a while to be listed."""
    found = wait_until(find, provider.timeout / 2, 0.5, longest=provider.timeout)
    return found[0] if found else None


def _terminate_if_created(provider: Provider, request: InstanceRequest) -> bool:
    """Wait for the instance of an interrupted request, and end it. Tell whether it was found and ended."""
    log.info(f"{provider.title} has been asked for a pod already; waiting for it, in order to end it")
    is_ended = False
    try:
        with contextlib.suppress(GpuhopError):
            if instance := _find_soon(provider, lambda: named(provider, request.name, request.given_up)):
                provider.terminate(instance.id)
                is_ended = True
    finally:
        if not is_ended:
            log.warning(
                f"the pod {request.name} may yet start, and bill. It ends itself when it is given no job, and the "
                "next gpuhop command ends it too: gpuhop ls"
            )
    return is_ended


def _boot(provider: Provider, request: InstanceRequest, offer: Offer) -> Boot:
    """Return the script and the variables that start the watchdog on a new instance."""
    now, boot_time = time.time() + provider.clock_skew(), pod_request.boot_time(provider.target.settings)
    config = watchdog.Config(
        control_folder=control_folder(request.name),
        markers=request.markers,
        deadline=now + paid_seconds(provider, request.budget, offer.rate, provider.disk_gb(offer)),
        give_up=now + boot_time,
        seconds_to_get_a_job=min(boot_time, _SECONDS_TO_GET_A_JOB),
        steps=provider.self_terminate_steps(),
    )
    env = {
        "PUBLIC_KEY": ssh.public_key(),
        watchdog.CONFIG_VARIABLE: json.dumps(config._asdict()),
        watchdog.CODE_VARIABLE: base64.b64encode(zlib.compress(files.read_bytes(watchdog.__file__))).decode(),
    }
    return Boot(_BOOT + provider.self_terminate_script(), env)
