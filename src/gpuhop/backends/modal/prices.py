"""This module lists Modal's GPUs, and computes what a Sandbox costs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...model import parsers
from ...remote.gpus import gpu_names
from ...remote.system.errors import GpuhopError
from . import sdk

DEFAULT_GPU = "L4"


class _Gpu(NamedTuple):
    """A `_Gpu` is the built-in description of one of Modal's GPU types."""

    key: str  # Its name in the workspace's rates.
    rate: float | None  # Dollars an hour, used if the workspace's rates are unavailable.
    max_count: int = 8


_GPUS = {
    "T4": _Gpu("t4", 0.59),
    "L4": _Gpu("l4", 0.80),
    "A10": _Gpu("a10g", 1.10, max_count=4),
    "L40S": _Gpu("l40s", 1.95),
    "A100-40GB": _Gpu("a100_40gb", 2.10),
    "A100-80GB": _Gpu("a100_80gb", 2.50),
    "RTX-PRO-6000": _Gpu("rtx6000", None),
    "H100": _Gpu("h100", 3.95),
    "H200": _Gpu("h200", 4.54),
    "B200": _Gpu("b200", 6.25),
    "B300": _Gpu("b300", 7.10),
}
_ALIASES = {"A10G": "A10", "A100": "A100-40GB", "H100-SXM": "H100"}
_CORE_RATE, _GIB_RATE = 0.142, 0.024


class Prices:
    """`Prices` come from the target's `gpu_prices`, or else the workspace's rates, or else the built-in table."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        pairs = (pair.partition("=") for pair in config.get("gpu_prices", []))
        self._configured = {name.upper(): parsers.dollars(price) for name, _, price in pairs}
        self._live: dict[str, float] = {}
        self.names = list({**_GPUS, **self._configured})
        self.error: GpuhopError | None = None
        try:
            with sdk.calling() as modal:
                rates = modal.Workspace.from_context().billing.rates()
                self._live = {key: float(rates[key]) for key in rates if "_hour_cost" in key}
        except GpuhopError as error:
            self.error = error

    @property
    def is_live(self) -> bool:
        """Tell whether the workspace's rates could be read."""
        return bool(self._live)

    def are_live(self, gpu: str | None) -> bool:
        """Tell whether none of the prices of a Sandbox with that GPU is built in."""
        name = (gpu or "").rstrip("!+")
        keys = ["cpu_hour_cost_sandbox", "mem_gib_hour_cost_sandbox"]
        if name and name not in self._configured:
            keys.append(f"gpu_hour_cost_{_GPUS[name].key}")
        return all(key in self._live for key in keys)

    def gpu(self, wanted: str, count: int) -> tuple[str, float]:
        """Return the GPU type as Modal spells it, and the hourly price of `count` of them.

        The type is checked here, since a typo would otherwise fail only on the server.
        """
        name = _ALIASES.get(wanted.upper(), wanted.upper())
        base, known = name.rstrip("!+"), self.names
        fits = [base] if base in known else gpu_names.matching(base, known)
        if len(fits) != 1:
            raise GpuhopError(f"'{wanted}' names no one GPU of Modal's. It has: {', '.join(fits or known)}")
        name = fits[0] + name[len(base) :]
        gpu = _GPUS.get(fits[0], _Gpu("", None))
        if count > gpu.max_count:
            raise GpuhopError(f"a Sandbox has at most {gpu.max_count} of {name}")
        rate = self.rate(fits[0])
        if rate is None:
            raise GpuhopError(
                f"the price of {name} is unknown, so no limit could be kept. Set the target's `gpu_prices`"
            )
        return name, rate * count

    def rate(self, name: str) -> float | None:
        """Return the hourly price of one GPU, or None if it is unknown."""
        gpu = _GPUS.get(name, _Gpu("", None))
        return self._configured.get(name) or self._live.get(f"gpu_hour_cost_{gpu.key}") or gpu.rate

    def host(self, cores: float, megabytes: int) -> float:
        """Return the hourly price of a Sandbox's cores and memory."""
        core, gib = (
            self._live.get("cpu_hour_cost_sandbox", _CORE_RATE),
            self._live.get("mem_gib_hour_cost_sandbox", _GIB_RATE),
        )
        return core * cores + gib * megabytes / 1024
