"""The GPU types, and what things cost. The SDK does not define the rates' keys; these are as its users spell them."""

from typing import NamedTuple


class Gpu(NamedTuple):
    card: str
    memory_gb: int
    most: int = 8


GPUS = {
    "T4": Gpu("Tesla T4", 16),
    "L4": Gpu("NVIDIA L4", 24),
    **dict.fromkeys(("A10", "A10G"), Gpu("NVIDIA A10", 24, most=4)),
    "L40S": Gpu("NVIDIA L40S", 48),
    **dict.fromkeys(("A100", "A100-40GB"), Gpu("NVIDIA A100-SXM4-40GB", 40)),
    "A100-80GB": Gpu("NVIDIA A100-SXM4-80GB", 80),
    "RTX-PRO-6000": Gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96),
    **dict.fromkeys(("H100", "H100!"), Gpu("NVIDIA H100 80GB HBM3", 80)),
    "H200": Gpu("NVIDIA H200", 141),
    **dict.fromkeys(("B200", "B200+"), Gpu("NVIDIA B200", 180)),
    "B300": Gpu("NVIDIA B300 SXM6 AC", 288),
}

RATES = {
    "cpu_hour_cost": "0.04730",
    "cpu_hour_cost_sandbox": "0.14190",
    "mem_gib_hour_cost": "0.00800",
    "mem_gib_hour_cost_sandbox": "0.02400",
    "volume_storage_gib_month_cost": "0.09000",
    "gpu_hour_cost_t4": "0.59000",
    "gpu_hour_cost_l4": "0.80000",
    "gpu_hour_cost_a10g": "1.10000",
    "gpu_hour_cost_l40s": "1.95000",
    "gpu_hour_cost_a100_40gb": "2.10000",
    "gpu_hour_cost_a100_80gb": "2.50000",
    "gpu_hour_cost_rtx6000": "3.03000",
    "gpu_hour_cost_h100": "3.95000",
    "gpu_hour_cost_h200": "4.54000",
    "gpu_hour_cost_b200": "6.25000",
}
