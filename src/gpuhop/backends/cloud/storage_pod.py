"""A storage pod is a cheap instance without GPUs, rented for a moment to reach a volume."""

import os

from ...model.log import log
from ...remote.jobdir.spec import Settings
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ..pods.connection import PodConnection
from . import instances, rentals, ssh
from .provider import InstanceRequest, Offer, Provider, Volume

_LEAST_BUDGET = 0.25  # In dollars.


def volume_for_copy(provider: Provider, is_written: bool) -> Volume:
    """Return the volume that `cp` reads or writes. For a write, it may be one that is yet to be created."""
    if volume := provider.find_volume():
        return volume
    name = provider.target.name
    if not provider.allows_volumes():
        raise GpuhopError(f"a copy needs a network volume, which {name} rules out. Change its `cloud` or `volume`")
    if not is_written:
        raise GpuhopError(f"{name} has no volume to copy from. Set its `volume`, or use `gpuhop fetch` for a job")
    return provider.propose_volume(provider.offers(Settings(gpus=1), provider.target.settings.get("datacenters", [])))


def cost_lines(provider: Provider, volume: Volume) -> list[tuple[str, str]]:
    """Return what a copy to or from the volume costs, under headings."""
    offers = _offers(provider, [volume.datacenter])
    if not offers:
        raise GpuhopError(f"no CPU pod is in stock in {volume.datacenter}, to reach the volume. Try again later")
    price = f"{formatting.money(offers[0].rate)} an hour, up to {formatting.money(_budget(offers))}"
    storage = volume.describe()
    if volume.id is None:
        storage = (
            f"a new volume will be created: {storage} until you delete it. This target's jobs will then run "
            "only there. Its `datacenters` and `volume_size` choose otherwise"
        )
    return [("machine", f"{offers[0].label}, for as long as the copy takes"), ("price", price), ("storage", storage)]


def start(provider: Provider, volume_id: str | None, datacenters: list[str]) -> PodConnection:
    """Rent a storage pod, and return a connection that ends it when it is closed."""
    name, offers = f"gpuhop-reader-{os.urandom(4).hex()}", _offers(provider, datacenters)
    request = InstanceRequest(name, provider.storage_pod_image, volume_id, _budget(offers), [])
    rentals.open_rental(name, provider.target, None)
    try:
        instance = instances.rent(provider, request, offers)
    except GpuhopError as error:
        rentals.close_rental(name)
        raise GpuhopError(f"no CPU pod is available in {datacenters[0]}: {error}. Try again later") from None

    def end() -> None:
        provider.terminate(instance.id)
        rentals.close_rental(name)

    try:
        log.info(f"reaching the volume through a CPU pod, at {formatting.money(instance.rate)} an hour")
        connection, _ = ssh.wait_and_connect(provider, instance, lambda: True)
    except BaseException:
        end()
        raise
    connection.on_close = end
    return connection


def _offers(provider: Provider, datacenters: list[str]) -> list[Offer]:
    return provider.offers(Settings(gpus=0), datacenters).within(datacenters)


def _budget(offers: list[Offer]) -> float:
    """Return the most that a storage pod may cost, in dollars."""
    return max(_LEAST_BUDGET, 4 * offers[0].rate) if offers else 0.0
