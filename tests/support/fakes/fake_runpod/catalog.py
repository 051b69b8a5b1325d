"""What is for rent, where, and at what price."""

from dataclasses import dataclass

from .messages import Problem

MOST_GPUS = 8
MOST_VCPUS = 32

# Region, and volume types with the default first.
DATACENTERS = {
    "EU-RO-1": ("EUROPE", ["STANDARD"]),
    "US-KS-2": ("NORTH_AMERICA", ["HIGH_PERFORMANCE", "STANDARD"]),
    "OC-AU-1": ("OCEANIA", []),
}


@dataclass
class Gpu:
    id: str
    name: str
    memory: int
    secure: float
    community: float  # 0 where that cloud has none.
    ram: int  # Host memory and processors come with each card.
    vcpus: int

    @property
    def maker(self):
        return self.id.split()[0]

    def price(self, cloud):
        return self.secure if cloud == "SECURE" else self.community

    def describe(self):
        return {
            "id": self.id,
            "name": self.name,
            "pool": None,
            "manufacturer": self.maker,
            "memory": self.memory,
            "secure": True,
            "community": bool(self.community),
            "price": {"secure": self.secure, "community": self.community},
            "maxCount": {"secure": MOST_GPUS, "community": MOST_GPUS if self.community else 0},
        }


@dataclass
class Cpu:
    id: str
    name: str
    ram: int  # Both for one vCPU.
    secure: float

    def price(self, cloud):
        return self.secure if cloud == "SECURE" else 0

    def describe(self):
        return {
            "id": self.id,
            "name": self.name,
            "group": self.id[:4].upper(),
            "vcpu": {"min": 2, "max": MOST_VCPUS},
            "ramGbPerVcpu": self.ram,
            "price": {"securePerVcpu": self.secure, "serverlessPerVcpu": self.secure},
        }


class Catalog:
    def __init__(self):
        gpus = [
            Gpu("NVIDIA H100 80GB HBM3", "H100 SXM", 80, 3.99, 2.69, 125, 20),
            Gpu("NVIDIA H100 PCIe", "H100 PCIe", 80, 2.89, 1.99, 188, 16),
            Gpu("NVIDIA H100 NVL", "H100 NVL", 94, 3.19, 2.59, 94, 16),
            Gpu("NVIDIA A100-SXM4-80GB", "A100 SXM", 80, 1.79, 1.39, 125, 16),
            Gpu("NVIDIA A40", "A40", 48, 0.44, 0, 50, 9),
            Gpu("NVIDIA GeForce RTX 4090", "RTX 4090", 24, 0.69, 0.34, 41, 6),
            Gpu("NVIDIA B200", "B200", 180, 6.79, 5.98, 283, 28),
            Gpu("AMD Instinct MI300X OAM", "MI300X", 192, 2.49, 0, 283, 24),
        ]
        cpus = [
            Cpu("cpu3c", "Compute-Optimized", 2, 0.03),
            Cpu("cpu3g", "General Purpose", 4, 0.04),
            Cpu("cpu3m", "Memory-Optimized", 8, 0.055),
            Cpu("cpu5c", "Compute-Optimized", 2, 0.035),
            Cpu("cpu5g", "General Purpose", 4, 0.046),
            Cpu("cpu5m", "Memory-Optimized", 8, 0.065),
        ]
        self.gpus = {gpu.id: gpu for gpu in gpus}
        self.cpus = {cpu.id: cpu for cpu in cpus}
        # Free cards or vCPUs by (id, datacenter). Both clouds draw on them.
        self.free = {(gpu, place): 16 for gpu in self.gpus for place in DATACENTERS}
        self.free |= {(cpu, place): 256 for cpu in self.cpus for place in DATACENTERS}
        self.claimed = {}
        self.cuda = dict.fromkeys(DATACENTERS, "12.8")  # What the hosts of each have.

    def describe_gpu(self, gpu, query):
        stock = self._stock(gpu, query, "count", MOST_GPUS)
        if "dataCenters" in stock:
            versions = {self.cuda[place["id"]] for place in stock["dataCenters"]}
            stock["cudaVersions"] = [
                {"version": each, "available": True} for each in sorted(versions) if gpu.maker == "NVIDIA"
            ]
        return gpu.describe() | stock

    def describe_cpu(self, cpu, query):
        return cpu.describe() | self._stock(cpu, query, "vcpuCount", MOST_VCPUS)

    def describe_datacenter(self, place, query):
        region, volume_types = DATACENTERS[place]
        entry = {"id": place, "name": place, "region": region, "networkVolumeTypes": volume_types}
        for kind, offers in (("gpu", self.gpus), ("cpu", self.cpus)):
            if f"{kind.upper()}_AVAILABILITY" in query.get("include", "").split(","):
                entry[f"{kind}Availability"] = [
                    {"id": offer.id, "name": offer.name, "availability": _level(self._shown(offer, place))}
                    for offer in offers.values()
                ]
        return entry | {"compliance": [], "globalNetwork": False}

    def has_cuda(self, offer, place, least):
        return least is None or (offer.maker == "NVIDIA" and float(self.cuda[place]) >= float(least))

    def _shown(self, offer, place):
        return self.claimed.get((offer.id, place), self.free[offer.id, place])

    def _stock(self, offer, query, count_key, most):
        if "include" not in query:
            if stray := sorted({"product", "cloud", count_key} & set(query)):
                raise Problem(400, f"{stray[0]} is valid only with include=AVAILABILITY")
            return {}
        if "product" not in query:
            raise Problem(400, "product is required with include=AVAILABILITY")
        count = int(query.get(count_key, 1))
        offered = count <= most and offer.price(query.get("cloud", "SECURE"))
        suited = [
            place for place in DATACENTERS if offered and self.has_cuda(offer, place, query.get("minCudaVersion"))
        ]
        pods = {place: self._shown(offer, place) // count for place in suited}
        places = [{"id": place, "name": place, "availability": _level(fit)} for place, fit in pods.items() if fit]
        return {"availability": _level(sum(pods.values()))} | ({"dataCenters": places} if places else {})


def _level(pods):
    return "HIGH" if pods >= 8 else "MEDIUM" if pods >= 3 else "LOW" if pods else "NONE"
