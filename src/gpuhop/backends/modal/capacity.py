"""What Modal has for rent."""

from ...model.capacity import Capacity, Gpus
from ...model.target import Target
from ...transport import Unreachable
from . import prices


def ask(target: Target) -> Capacity:
    known = prices.Prices(target.settings)
    if isinstance(known.trouble, Unreachable):
        raise known.trouble
    notes = ["Modal does not tell its stock. CPUs and memory cost extra"]
    notes += ["the prices are built in, since Modal would not give the workspace's own"] * (not known.is_live)
    return Capacity([Gpus(name, price=known.rate(name)) for name in known.names], is_rented=True, notes=notes)
