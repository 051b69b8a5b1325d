"""Train a linear model with DeepSpeed's ZeRO, stage 1."""

import deepspeed
import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
config = {"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.1), config=config)

for _ in range(50):
    batch = torch.randn(32, 8, device=engine.device)
    loss = (engine(batch) - batch.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(f"processes={engine.world_size} loss={loss.item():.4f}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
