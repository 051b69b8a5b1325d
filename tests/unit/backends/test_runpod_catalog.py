"""RunPod's list of GPUs, cut down to the fields that are read, gives the right offers."""

from types import SimpleNamespace

import pytest

from gpuhop.backends.cloud.runpod import catalog
from gpuhop.remote.jobdir.spec import Settings
from gpuhop.remote.system.errors import GpuhopError


def gpu(gpu_id, name, price, **stock):
    places = [{"id": place, "availability": level} for place, level in stock.items()]
    return {
        "id": gpu_id,
        "name": name,
        "memory": 80,
        "secure": True,
        "price": {"secure": price},
        "maxCount": {"secure": 4},
        "dataCenters": places,
    }


GPUS = [
    gpu("NVIDIA A40", "A40", 0.4, EU="NONE"),
    gpu("AMD Instinct MI300X OAM", "MI300X", 0.5, EU="HIGH"),
    gpu("NVIDIA H100 PCIe", "H100 PCIe", 2.0, US="LOW"),
    gpu("NVIDIA H100 80GB HBM3", "H100 SXM", 3.0, US="LOW", EU="HIGH"),
]


def offers(datacenters=(), **settings):
    return catalog.offers(
        SimpleNamespace(list=lambda *args, **query: GPUS), {}, Settings(**settings), list(datacenters)
    )


@pytest.mark.parametrize(("datacenters", "chosen"), [([], "NVIDIA H100 PCIe"), (["EU"], "NVIDIA H100 80GB HBM3")])
def test_with_no_type_the_cheapest_nvidia_gpu_in_stock_is_chosen(datacenters, chosen):
    assert offers(datacenters, gpus=1).gpu_type == chosen


def test_offers_are_priced_for_the_pod_and_the_best_stocked_comes_first():
    found = offers(gpus=2, gpu_type="h100-sxm")
    assert [(each.datacenter, each.stock, each.rate) for each in found.in_stock] == [
        ("EU", "high", 6.0),
        ("US", "low", 6.0),
    ]
    assert [each.datacenter for each in found.within(["US"])] == ["US"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": 1, "gpu_type": "h100"}, "ambiguous"),
        ({"gpus": 1, "gpu_type": "b200"}, "is not in"),
        ({"gpus": 8, "gpu_type": "a40"}, "at most 4"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(GpuhopError, match=words):
        offers(**settings)
