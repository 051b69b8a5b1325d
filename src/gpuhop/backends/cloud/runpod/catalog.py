"""These functions choose what to rent from RunPod, and where."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ....remote.gpus import gpu_names
from ....remote.jobdir.spec import Settings
from ....remote.system import formatting
from ....remote.system.errors import GpuhopError
from ....remote.system.files import Json
from ...pods import request
from ..provider import Offer, Offers, Volume
from .api import Api

_LEVELS = ("HIGH", "MEDIUM", "LOW")
# The image, and the CUDA that its host must have.
_DEFAULT = ("runpod/pytorch:1.0.3-cu1281-torch291-ubuntu2404", "12.8")
_FOR_B300 = ("runpod/pytorch:1.0.3-cu1300-torch291-ubuntu2404", "13.0")
_FOR_AMD = ("runpod/pytorch:2.4.0-py3.10-rocm6.1.0-ubuntu22.04", None)
_DEFAULT_VOLUME_GB = 50
VOLUME_TYPE = "STANDARD"  # Left out, it would be the datacenter's own default, which may cost more.
_GB = 1 << 30

Config = Mapping[str, Any]


def cloud(config: Config) -> str:
    """Return the target's tier of RunPod: secure or community."""
    return str(config.get("cloud", "secure"))


def offers(api: Api, config: Config, settings: Settings, datacenters: list[str]) -> Offers:
    """Return the offers that fit the settings.

    `datacenters` matter only to the choice of a GPU whose type was left out.
    """
    return _gpus(api, config, settings, datacenters) if settings.gpus else _cpus(api, config, settings)


def volumes(api: Api) -> list[Volume]:
    found = api.list("network-volumes", "networkVolumes")
    return [_volume(each["id"], each["name"], each["size"], each["dataCenter"]) for each in found]


def find_volume(api: Api, wanted: str, config: Config) -> Volume | None:
    """Return the volume whose id or name is `wanted`, or None if the target has none."""
    if wanted == "none" or (cloud(config) == "community" and "volume" not in config):
        return None
    known = volumes(api)
    fits = [each for each in known if each.id == wanted] or [each for each in known if each.name == wanted]
    if len(fits) > 1:
        raise GpuhopError(
            f"{len(fits)} volumes are named {wanted}. Set `volume` to one of: {', '.join(str(v.id) for v in fits)}"
        )
    if not fits and "volume" in config and "volume_size" not in config:
        have = "; ".join(f"{each.id} ({each.describe()})" for each in known) or "none"
        raise GpuhopError(f"the account has no volume '{wanted}'. It has: {have}. To be offered one, set `volume_size`")
    if fits and cloud(config) == "community":
        raise GpuhopError("a network volume works only in the secure cloud. Leave out `cloud` or `volume`")
    return fits[0] if fits else None


def propose_volume(api: Api, name: str, config: Config, found: Offers) -> Volume:
    """Return a volume to create in a datacenter that has the GPU and, if possible, CPU pods for cheap work."""
    with_volumes = {
        each["id"]
        for each in api.list("catalog/datacenters", "dataCenters")
        if VOLUME_TYPE in each["networkVolumeTypes"]
    }
    with_cpus = {offer.datacenter for offer in _cpus(api, config, Settings()).in_stock}
    fits = [
        o.datacenter
        for o in found.within(config.get("datacenters", []) or sorted(with_volumes))
        if o.datacenter in with_volumes
    ]
    if not fits:
        raise GpuhopError(f"no datacenter with volumes has {found.sample.label} in stock{found.describe_stock()}")
    size = max(math.ceil(config["volume_size"] / _GB), 10) if "volume_size" in config else _DEFAULT_VOLUME_GB
    return _volume(None, name, size, str(max(fits, key=lambda each: each in with_cpus)))


def _volume(volume_id: str | None, name: str, size: int, datacenter: str) -> Volume:
    monthly_price = 0.07 * min(size, 1000) + 0.05 * max(size - 1000, 0)
    return Volume(volume_id, name, size, datacenter, monthly_price)


def _gpus(api: Api, config: Config, settings: Settings, datacenters: list[str]) -> Offers:
    """Return the offers of the GPU type that fits the settings."""
    count, tier = settings.gpus or 1, cloud(config)
    has_own_image = bool(settings.image or "image" in config)
    listed = gpus_for_rent(api, config, count, has_own_image)
    gpu = _choose(listed, settings, tier, datacenters)
    if count > gpu["maxCount"][tier]:
        raise GpuhopError(f"a pod of the {tier} cloud has at most {gpu['maxCount'][tier]} of {gpu['name']}")
    default, cuda = _default_image(gpu["id"])
    image = request.image(settings, config, default)
    requirements = {
        "minCudaVersion": cuda if image == default or not has_own_image else None,
        "minVcpuCountPerGpu": math.ceil(settings.cpus / count) if settings.cpus else None,
        "minRamPerGpu": math.ceil(settings.mem / count / _GB) if settings.mem else None,
    }
    hardware = {
        "gpu": {"id": gpu["id"], "count": count, **{key: value for key, value in requirements.items() if value}}
    }
    sample = Offer(hardware, f"{count} x {gpu['name']} ({gpu['memory']} GB)", gpu["price"][tier] * count, None, "none")
    return Offers(_in_stock(gpu, sample), sample, image, gpu["id"], reports_gpu_use="AMD" not in gpu["id"])


def gpus_for_rent(api: Api, config: Config, count: int, has_own_image: bool) -> list[Json]:
    """Return the catalog's GPUs. The stock of each counts only the hosts whose CUDA can run its default image."""
    tier = cloud(config)

    @functools.cache
    def listing(least_cuda: str | None) -> dict[str, Json]:
        query: dict[str, str | int] = {
            "include": "AVAILABILITY",
            "product": "POD",
            "count": count,
            "cloud": tier.upper(),
        }
        if least_cuda:
            query["minCudaVersion"] = least_cuda
        return {each["id"]: each for each in api.list("catalog/gpus", "gpus", **query)}

    found = []
    for gpu in (each for each in listing(None).values() if each[tier] and each["price"][tier]):
        least_cuda = None if has_own_image else _default_image(gpu["id"])[1]
        found.append(listing(least_cuda).get(gpu["id"], {**gpu, "availability": "NONE", "dataCenters": []}))
    return found


def _default_image(gpu_id: str) -> tuple[str, str | None]:
    """Return the default image for a GPU type, and the CUDA version that its host must have."""
    if "AMD" in gpu_id:
        return _FOR_AMD
    return _FOR_B300 if "B300" in gpu_id else _DEFAULT


def _choose(gpus: list[Json], settings: Settings, tier: str, datacenters: list[str]) -> Json:
    """Return the catalog entry of the requested GPU type. With no type, take the cheapest, in stock if possible."""
    wanted = settings.gpu_type
    if wanted is None:
        usable = [g for g in gpus if "AMD" not in g["id"] and g["maxCount"][tier] >= (settings.gpus or 1)]
        stocked = [
            g for g in usable if any(not datacenters or place in (None, *datacenters) for place, _ in _places(g))
        ]
        if not usable:
            raise GpuhopError(f"no pod of the {tier} cloud has {settings.gpus} GPUs")
        return min(stocked or usable, key=lambda gpu: gpu["price"][tier])
    fits = [gpu for gpu in gpus if wanted.lower() in (gpu["id"].lower(), gpu["name"].lower())]
    for keys in (["name"], ["id"], ["id", "name"]):
        named = {" ".join(gpu[key] for key in keys): gpu for gpu in gpus}
        if not fits:
            fits = [named[name] for name in gpu_names.matching(wanted, named)]
    if len(fits) == 1:
        return fits[0]
    listing = ", ".join(
        f"{g['name'].lower().replace(' ', '-')} ({formatting.money(g['price'][tier])})" for g in fits or gpus
    )
    problem = "is ambiguous. It fits" if fits else f"is not in RunPod's {tier} cloud, which has"
    raise GpuhopError(f"the GPU type '{wanted}' {problem}: {listing}")


def _cpus(api: Api, config: Config, settings: Settings) -> Offers:
    """Return the offers of CPU pods that fit the settings, cheapest first. Their CPU count is a power of two."""
    count = 1 << (max(settings.cpus or settings.slots or 2, 2) - 1).bit_length()
    listed = api.list("catalog/cpus", "cpus", include="AVAILABILITY", product="POD", vcpuCount=count)
    fits = [
        each
        for each in sorted(listed, key=lambda each: each["price"]["securePerVcpu"])
        if each["vcpu"]["min"] <= count <= each["vcpu"]["max"]
        and each["ramGbPerVcpu"] * count * _GB >= (settings.mem or 0)
    ]
    if not fits:
        raise GpuhopError(f"no CPU pod has {count} CPUs and that much memory. Change --cpus or --mem")
    samples = [
        Offer(
            {"cpu": {"id": c["id"], "vcpuCount": count}},
            f"a pod with {count} CPUs",
            c["price"]["securePerVcpu"] * count,
            None,
            "none",
        )
        for c in fits
    ]
    offers = [offer for flavour, sample in zip(fits, samples, strict=True) for offer in _in_stock(flavour, sample)]
    return Offers(offers, samples[0], request.image(settings, config, _DEFAULT[0]))


def _places(entry: Json) -> list[tuple[str | None, str]]:
    """Return each datacenter where a catalog entry is in stock, with its stock level, highest first."""
    listed = [(each["id"], each["availability"]) for each in entry.get("dataCenters") or []]
    places = listed or [(None, entry.get("availability", "LOW"))]
    return sorted((place for place in places if place[1] in _LEVELS), key=lambda place: _LEVELS.index(place[1]))


def _in_stock(entry: Json, sample: Offer) -> list[Offer]:
    return [sample._replace(datacenter=place, stock=level.lower()) for place, level in _places(entry)]
