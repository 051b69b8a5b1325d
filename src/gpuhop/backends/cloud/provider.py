"""A GPU cloud is supported by a subclass of `Provider`. `CloudBackend` does all that clouds have in common."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...model.target import Target
from ...remote.gpus.capacity import Capacity, Gpus
from ...remote.jobdir.spec import Settings
from ...remote.pod.watchdog import Step
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...transport import Unreachable


class OfferRefused(GpuhopError):
    """The provider has certainly not created this instance, and another offer may still be had."""


class SoldOut(OfferRefused):
    """The offer is not in stock."""


class NoAddress(GpuhopError):
    """An instance runs on a host that cannot be reached from outside. Another host may do."""


class Unanswered(Unreachable):
    """A request got no answer, and may have been carried out."""


class Offer(NamedTuple):
    """An offer is a machine that may be rented."""

    hardware: Any  # Provider-specific data for `create`.
    label: str
    rate: float  # In dollars an hour.
    datacenter: str | None = None  # None where the provider is left to choose.
    stock: str = "some"


class Offers(NamedTuple):
    """These are the offers of the one type of machine that fits a job."""

    in_stock: list[Offer]  # The best first.
    sample: Offer  # Whether or not it is in stock.
    image: str  # The job's, or the default for this type.
    gpu_type: str | None = None  # As the provider spells it.
    reports_gpu_use: bool = True  # Whether nvidia-smi works there.

    def within(self, datacenters: Sequence[str]) -> list[Offer]:
        """Return those in stock in these datacenters, or with none, anywhere."""
        if not datacenters:
            return self.in_stock
        unplaced = [offer for offer in self.in_stock if not offer.datacenter]
        anywhere = [offer._replace(datacenter=each) for offer in unplaced for each in datacenters]
        return [offer for offer in self.in_stock if offer.datacenter in datacenters] + anywhere

    def describe_stock(self) -> str:
        """Return a sentence, to follow another, that says where it is in stock; or "" if it is nowhere."""
        places = dict.fromkeys(offer.datacenter for offer in self.in_stock if offer.datacenter)
        return f". It is in stock in {', '.join(places)}" if places else ""


class Volume(NamedTuple):
    """A volume is storage that outlasts an instance."""

    id: str | None  # None for one that is yet to be created.
    name: str
    size: int  # In GB.
    datacenter: str
    monthly_price: float

    def describe(self) -> str:
        return f"{self.name}, {self.size} GB in {self.datacenter}, {formatting.money(self.monthly_price)} a month"


class SshAddress(NamedTuple):
    host: str
    port: int
    user: str


class Instance(NamedTuple):
    """An instance is a rented machine, as the provider last described it."""

    id: str
    name: str
    state: str  # The provider's own word for it.
    rate: float  # In dollars an hour, or 0 if the provider does not say.
    address: SshAddress | None = None  # None until it is known.
    is_stopped: bool = False  # It will never run again.
    is_terminated: bool = False  # It is stopped, and nothing of it is billed any more.
    datacenter: str | None = None
    disk_gb: int = 0
    is_up: bool = False  # Its container is known to run, so its address should be there.


class InstanceRequest(NamedTuple):
    """This is what an instance is to be, on whichever offer."""

    name: str
    image: str
    volume: str | None  # The id of one to mount at `Provider.mount`.
    budget: float  # In dollars.
    markers: list[str]  # Files on the volume by which a restarted container knows that it has had its job.
    given_up: Sequence[str] = ()  # The ids of former instances of that name, which may still be listed.


class Boot(NamedTuple):
    """The container must run this script with `sh -c`, with these variables. It starts sshd on port 22."""

    script: str
    env: dict[str, str]


class Provider:
    """A provider rents out machines that run a container image, and that can be reached by SSH."""

    title = ""  # As messages spell it.
    mount = "/workspace"  # Job folders are under this, on the volume if there is one.

    def __init__(self, target: Target) -> None:
        self.target = target

    def offers(self, settings: Settings, datacenters: Sequence[str]) -> Offers:
        """Return the offers that fit the settings' GPUs, CPUs and memory, or refuse the settings.

        `datacenters` matter only to the choice of a GPU whose type was left out.
        """
        raise NotImplementedError

    def create(self, request: InstanceRequest, offer: Offer, boot: Boot) -> Instance:
        """Create an instance, and never repeat a request that may have been carried out.

        Raise SoldOut, OfferRefused or Unanswered. Any other GpuhopError must mean that nothing was created.
        """
        raise NotImplementedError

    def instances(self) -> list[Instance]:
        """Return the account's instances, oldest first."""
        raise NotImplementedError

    def terminate(self, instance_id: str) -> None:
        """End an instance and its bill. One that is gone already is no error."""
        raise NotImplementedError

    def self_terminate_steps(self) -> list[Step]:
        """Return the ways in which an instance can end itself. Its watchdog tries them in order."""
        raise NotImplementedError

    # The rest have defaults.

    storage_pod_image = "python:3.12-slim"
    timeout = 30.0  # How long an answer may take, in seconds.
    key_name = "API key"  # For the message about an instance of another account.

    def instance(self, instance_id: str) -> Instance | None:
        """Return one instance with its address, if it exists."""
        return next((each for each in self.instances() if each.id == instance_id), None)

    def log_tail(self, instance_id: str, lines: int) -> Sequence[str]:
        """Return the last lines that the container has printed."""
        return []

    def account(self) -> str:
        """Return something that tells accounts apart and is no secret, since it is stored."""
        return ""

    def clock_skew(self) -> float:
        """Return how many seconds the provider's clock is ahead of ours."""
        return 0.0

    def short_timeouts(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which requests give up early, so that they do not hold up the user's command."""
        return contextlib.nullcontext()

    def self_terminate_script(self) -> str:
        """Return shell code that ends an instance whose image has no Python, and so no watchdog."""
        return "exit 1"

    def disk_gb(self, offer: Offer) -> int:
        """Return the size of an instance's own disk."""
        return round(self.target.settings.get("disk", 50 << 30) / (1 << 30)) or 1

    def disk_rate(self, disk_gb: int) -> float:
        """Return what such a disk adds to an instance's price, in dollars an hour."""
        return 0.0

    def describe_place(self, datacenter: str) -> str:
        return datacenter

    def price_notes(self, rate: float) -> list[tuple[str, str]]:
        """Return more to know before paying that much an hour, under headings."""
        return []

    def warnings(self) -> list[str]:
        """Return what to warn of before any job on this target."""
        return []

    def capacity(self) -> Capacity:
        """Return the GPUs for rent, for `gpus`."""
        offers = self.offers(Settings(gpus=1), [])
        stock = offers.in_stock[0].stock if offers.in_stock else "none"
        return Capacity([Gpus(offers.gpu_type, price=offers.sample.rate, stock=stock)], is_rented=True)

    # Only a provider that has volumes defines these.

    def allows_volumes(self) -> bool:
        """Tell whether this target could have a volume."""
        return False

    def volume_name(self) -> str:
        return str(self.target.settings.get("volume", f"gpuhop-{self.target.name}"))

    def volumes(self) -> list[Volume]:
        """Return the account's volumes."""
        return []

    def find_volume(self) -> Volume | None:
        """Return this target's volume, if it exists."""
        return next((volume for volume in self.volumes() if volume.name == self.volume_name()), None)

    def propose_volume(self, offers: Offers) -> Volume:
        """Return a volume that could be created, in a datacenter that has one of those offers."""
        raise NotImplementedError

    def create_volume(self, volume: Volume) -> str:
        """Create a volume, and return its id. Raise Unanswered if it may have been created."""
        raise NotImplementedError
