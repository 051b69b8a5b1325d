"""Fit a line by gradient descent, as a small training script would. It needs no GPU and no packages."""

import argparse
import json
import os
import random
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

random.seed(args.seed)
points = [(x, 3 * x + random.gauss(0, 0.1)) for x in (random.uniform(-1, 1) for _ in range(200))]
training, validation = points[:100], points[100:]

checkpoint = Path(os.environ.get("GPUHOP_OUT", "."), "checkpoint.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"epoch": 0, "slope": 0.0}
slope = state["slope"]

for epoch in range(state["epoch"] + 1, args.epochs + 1):
    for x, y in training:
        slope -= args.lr * (slope * x - y) * x
    time.sleep(0.2)  # A real epoch takes time.
    val_loss = sum((slope * x - y) ** 2 for x, y in validation) / len(validation)
    print(f"epoch={epoch} val_loss={val_loss:.4g}")
    # A job can be stopped at any moment, so the checkpoint gets its name only when it is whole.
    unfinished = checkpoint.with_suffix(".tmp")
    unfinished.write_text(json.dumps({"epoch": epoch, "slope": slope}))
    unfinished.replace(checkpoint)
