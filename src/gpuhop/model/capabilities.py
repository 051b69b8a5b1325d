"""Capabilities say what a backend can do. Refusals of options and the manual's table both derive from them."""

from enum import Enum


class Can(Enum):
    """Each member is a capability, and its value is the label of its row in the manual's table."""

    SHARDS = "`--jobs`"
    RESOURCES = "`--cpus`, `--mem`"
    REQUEUE = "`--requeue`, `--max-requeues`"
    NODES = "`--nodes`"
    RANKS = "`--ranks-per-gpu`"
    MOUNTS = "`--mount`"
    FRACTIONS = "`-g 0.5`"
    PARTITIONS = "`--partition`, `--account`, `--qos`"
    SBATCH = "`--sbatch`"
    NODE_POOLS = "`--node-pool`"
    PATCH = "`--patch`"
    PAID = "`--max-cost`"
    STOCK = "`--wait-for-stock`"
    CHAINS = "Goes from stage to stage without the client"
