"""These functions say what a job would rent and what that costs, before anything is spent."""

from typing import NamedTuple

from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ..base import HealthCheck, Plan, sharing_advice
from ..pods import request
from .provider import Offer, Provider, Volume


class Choice(NamedTuple):
    """A `Choice` says what to rent and where. It is the `placement` of a plan on a cloud."""

    offers: list[Offer]
    datacenters: list[str]
    volume: Volume | None


def plan(provider: Provider, job: Job, submission: Submission, proposed: Volume | None) -> Plan:
    """Plan a job. `proposed` is the new volume that another stage of the job has chosen."""
    settings, config = request.with_gpu_count(submission.settings), provider.target.settings
    volume = provider.find_volume() or proposed
    datacenters = _datacenters(provider, volume)
    offers = provider.offers(settings, datacenters)
    request.check_prepared_persists(job, settings, [provider.mount])
    needs_volume = request.needs_storage(job, settings, provider.mount)
    if not volume and ("volume_size" in config or needs_volume):
        if needs_volume and not settings.prepare:
            raise GpuhopError(
                "--data names a path on the volume, and there is none yet. Fill it with --prepare or `gpuhop cp`"
            )
        if not provider.allows_volumes():
            raise GpuhopError("--prepare and a relative --data need a network volume, which this target rules out")
        volume = provider.propose_volume(offers)
        datacenters = [volume.datacenter]
    if settings.smoke and not settings.smoke_until and not offers.reports_gpu_use:
        raise GpuhopError("gpuhop cannot see whether an AMD GPU is used, so --smoke needs --smoke-until here")
    usable = offers.within(datacenters)
    if not usable and not settings.wait_for_stock:
        where = f" in {', '.join(datacenters)}" if datacenters else ""
        why = f", where the volume {volume.name} is" if volume else ""
        raise GpuhopError(
            f"{offers.sample.label} is not in stock{where}{why}{offers.describe_stock()}. "
            "Choose another GPU or target, or add --wait-for-stock 2h"
        )
    best = usable[0] if usable else offers.sample
    place = provider.describe_place(best.datacenter or " or ".join(datacenters) or "any datacenter")
    machine = f"{best.label} in {place}"
    pods = len(submission.shards or range(job.shards))
    cost_lines = [
        ("stock", best.stock if usable else "none, so it will be waited for"),
        *provider.price_notes(best.rate * pods),
        ("storage", _describe_storage(provider, volume)),
    ]
    return Plan(
        submission._replace(settings=settings._replace(gpu_type=offers.gpu_type)),
        f"{pods} pods, each {machine}" if pods > 1 else machine,
        sharing_advice(settings.per_gpu or 1, settings.mps) + provider.warnings(),
        container=offers.image,
        rate=best.rate,
        cost_lines=cost_lines,
        placement=Choice(usable, datacenters, volume),
    )


def health_checks(provider: Provider) -> list[HealthCheck]:
    """Return the steps of `target check` for a cloud: the account, its volumes and the stock."""

    def account() -> str:
        rates = [instance.rate for instance in provider.instances() if instance.rate]
        return f"{formatting.count(len(rates), 'pod')} billing, at {formatting.money(sum(rates))} an hour"

    def volumes() -> str:
        used = provider.find_volume()
        rows = [
            f"{each.describe()} (this target's)" if each == used else each.describe() for each in provider.volumes()
        ]
        if not used:
            rows.append("this target has none, so results need a client to collect them")
        return "\n".join(rows)

    def stock() -> str:
        datacenters = _datacenters(provider, provider.find_volume())
        offers = provider.offers(Settings(gpus=1), datacenters).within(datacenters)
        if not offers:
            raise GpuhopError("no GPU is in stock")
        return f"the cheapest is {offers[0].label}, at {formatting.money(offers[0].rate)} an hour"

    return [
        HealthCheck("account", account, None, is_required=True),
        HealthCheck("volumes", volumes, "Check `volume`", is_required=True),
        HealthCheck("stock", stock, "Check `datacenters` and `volume`, or try later"),
    ]


def _datacenters(provider: Provider, volume: Volume | None) -> list[str]:
    """Return where the target's instances may be. An empty list means anywhere."""
    return [volume.datacenter] if volume else list(provider.target.settings.get("datacenters", []))


def _describe_storage(provider: Provider, volume: Volume | None) -> str:
    if volume is None:
        return (
            "no volume. Only logs, $GPUHOP_OUT and --keep files leave the pod, and only to a client. "
            f"With none there, it waits {formatting.duration(request.linger(provider.target.settings))} at its price, "
            "and then they are lost. To be offered a volume, set the target's `volume_size`"
        )
    text = f"{volume.describe()} until you delete it. A CPU pod reads it when need be, for a cent or so"
    return text if volume.id else f"a new volume will be created: {text}"
