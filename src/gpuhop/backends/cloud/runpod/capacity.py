"""This module lists what RunPod has for rent, in the target's cloud and datacenters."""

from ....remote.gpus.capacity import Capacity, Gpus, Node
from . import catalog
from .api import Api


def for_rent(api: Api, config: catalog.Config) -> Capacity:
    """Return the price and stock of each GPU type, overall and by datacenter."""
    tier, wanted = catalog.cloud(config), config.get("datacenters")
    listed = catalog.gpus_for_rent(api, config, 1, has_own_image="image" in config)
    rows, places = [], dict[str, list[Gpus]]()
    for gpu in sorted(listed, key=lambda g: g["price"][tier]):
        row = Gpus(gpu["name"], price=gpu["price"][tier])
        levels = {each["id"]: each["availability"].lower() for each in gpu.get("dataCenters") or []}
        stock = gpu.get("availability", "").lower() or None
        if wanted and levels:
            levels = {place: level for place, level in levels.items() if place in wanted}
            stock = next((level for level in ("high", "medium", "low") if level in levels.values()), "none")
        elif wanted and stock != "none":
            stock = None  # It is somewhere, and RunPod does not say where.
        rows.append(row._replace(stock=stock))
        for place, level in levels.items():
            places.setdefault(place, []).append(row._replace(stock=level))
    return Capacity(rows, [Node(place, "", gpus) for place, gpus in sorted(places.items())], is_rented=True)
