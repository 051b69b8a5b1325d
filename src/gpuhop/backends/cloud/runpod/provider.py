"""What a job would rent and what that costs, before anything is spent."""

from typing import NamedTuple

from ....model.target import Target
from ....remote.jobdir.spec import Job, Settings, Submission
from ....remote.system import formatting
from ....remote.system.errors import GpuhopError
from ...base import HealthCheck, Plan, sharing_advice
from ...pods import request
from ..rentals import MOUNT
from . import catalog
from .api import Api
from .catalog import Offer, Volume


class Placement(NamedTuple):
    offers: list[Offer]
    datacenters: list[str]
    volume: Volume | None


def plan(api: Api, target: Target, job: Job, submission: Submission, proposed: Volume | None) -> Plan:
    """`proposed` is the new volume that another stage of the job has chosen."""
    settings, config = request.with_gpu_count(submission.settings), target.settings
    volume = catalog.find_volume(api, target.name, config) or proposed
    datacenters = [volume.datacenter] if volume else config.get("datacenters", [])
    shelf = catalog.shelf(api, config, settings, datacenters)
    request.check_prepared_lasts(job, settings, [MOUNT])
    if not volume and ("volume_size" in config or request.needs_storage(job, settings, MOUNT)):
        if request.needs_storage(job, settings, MOUNT) and not settings.prepare:
            raise GpuhopError(
                "--data names a path on the volume, and there is none yet. Fill it with --prepare or `gpuhop cp`"
            )
        volume = catalog.propose_volume(api, target.name, config, shelf)
        datacenters = [volume.datacenter]
    if settings.smoke and not settings.smoke_until and "AMD" in (shelf.gpu_id or ""):
        raise GpuhopError("gpuhop cannot see whether an AMD GPU is used, so --smoke needs --smoke-until here")
    offers = shelf.within(datacenters)
    if not offers and not settings.wait_for_stock:
        where = f" in {', '.join(datacenters)}" if datacenters else ""
        why = f", where the volume {volume.name} is" if volume else ""
        raise GpuhopError(
            f"{shelf.sample.label} is not in stock{where}{why}{catalog.elsewhere(shelf)}. "
            "Choose another GPU or target, or add --wait-for-stock 2h"
        )
    best = offers[0] if offers else shelf.sample
    place = best.datacenter or " or ".join(datacenters) or "any datacenter"
    pods = len(submission.shards or range(job.shards))
    terms = [
        ("stock", best.stock if offers else "none, so it will be waited for"),
        ("credit", f"RunPod wants {formatting.money(best.rate * pods)}, an hour of the largest stage"),
        ("storage", _describe_storage(target, volume)),
    ]
    return Plan(
        submission._replace(settings=settings._replace(gpu_type=shelf.gpu_id)),
        f"{pods} pods, each " * (pods > 1) + f"{best.label} in {place}, {catalog.cloud(config)} cloud",
        sharing_advice(settings.per_gpu or 1, settings.mps),
        container=shelf.image,
        rate=best.rate,
        terms=terms,
        placement=Placement(offers, datacenters, volume),
    )


def _describe_storage(target: Target, volume: Volume | None) -> str:
    if volume is None:
        return (
            "no volume. Only logs, $GPUHOP_OUT and --keep files leave the pod, and only to a client. "
            f"With none there, it waits {formatting.duration(request.linger(target.settings))} at its price, "
            "and then they are lost. To be offered a volume, set the target's `volume_size`"
        )
    new = "a new volume will be created: " * (volume.id is None)
    return f"{new}{volume.describe()} until you delete it. A CPU pod reads it when need be, for a cent or so"


def health_checks(api: Api, target: Target) -> list[HealthCheck]:
    def account() -> str:
        pods = [pod for pod in api.list("pods", "pods") if pod["cost"]]
        return (
            f"{formatting.count(len(pods), 'pod')} billing, at {formatting.money(sum(p['cost'] for p in pods))} an hour"
        )

    def volumes() -> str:
        used = catalog.find_volume(api, target.name, target.settings)
        rows = [each.describe() + " (this target's)" * (each == used) for each in catalog.volumes(api)]
        return "\n".join(rows + ["this target has none, so results need a client to collect them"] * (not used))

    def stock() -> str:
        volume = catalog.find_volume(api, target.name, target.settings)
        places = [volume.datacenter] if volume else target.settings.get("datacenters", [])
        offers = catalog.shelf(api, target.settings, Settings(gpus=1), places).within(places)
        if not offers:
            raise GpuhopError("no GPU is in stock")
        return f"the cheapest is {offers[0].label}, at {formatting.money(offers[0].rate)} an hour"

    return [
        HealthCheck("account", account, None, is_vital=True),
        HealthCheck("volumes", volumes, "Check `volume`", is_vital=True),
        HealthCheck("stock", stock, "Check `datacenters` and `volume`, or try later"),
    ]
