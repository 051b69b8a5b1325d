"""Trains with loader workers, and saves when told to stop: `trainer.py [spawn]`. It goes on from its checkpoint.

As ranks, the first takes longest to save, and the others then exit with an error, as many scripts do.
"""

import os
import sys

import saver
import torch
import torch.distributed as dist


def train(rank, ranks):
    name = f"rank{rank}"
    saver.listen(name)
    if ranks > 1:
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
    if os.path.exists(f"{name}.pt"):
        saver.note(f"{name} resumed-after-{torch.load(f'{name}.pt')['steps']}")
        return
    batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    saver.work(name)
    if ranks > 1:
        dist.barrier(dist.new_group())  # A new group needs the launcher's store.
    saver.save(name, 0 if rank else 1.5)
    steps = 1 + len([next(batches) for _ in range(9)])
    torch.save({"steps": steps}, f"{name}.pt")
    saver.note(f"{name} checkpoint")
    sys.exit(143 if rank else 0)


if __name__ == "__main__":
    if "handles" in sys.argv:
        saver.listen("parent")
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, args=(2,), nprocs=2)
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
