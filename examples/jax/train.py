"""Fit a linear model with JAX, on a batch that is sharded over every device of every node."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()
sharding = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
local_batch = np.random.default_rng(jax.process_index()).normal(size=(32 * jax.local_device_count(), 8))
batch = jax.make_array_from_process_local_data(sharding, local_batch)


@jax.jit
def step(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((batch @ w - batch.sum(1)) ** 2))(weights)
    return weights - 0.1 * gradient, loss


weights = jnp.zeros(8)
for _ in range(20):
    weights, loss = step(weights, batch)
if jax.process_index() == 0:
    print(f"processes={jax.process_count()} loss={float(loss):.4f}")
