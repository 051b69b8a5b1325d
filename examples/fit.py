"""Fit a line by gradient descent. Needs only the standard library, so it runs anywhere."""

import argparse
import json
import os
import random
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--seed", type=int, required=True)
args = parser.parse_args()

random.seed(args.seed)
points = [(x, 3 * x - 1 + random.gauss(0, 0.1)) for x in (random.uniform(-1, 1) for _ in range(2000))]
slope = offset = 0.0
for _ in range(600):
    errors = [(slope * x + offset - y, x) for x, y in points]
    slope -= args.lr * sum(error * x for error, x in errors) / len(points)
    offset -= args.lr * sum(error for error, _ in errors) / len(points)

loss = sum((slope * x + offset - y) ** 2 for x, y in points) / len(points)
print(f"lr={args.lr} seed={args.seed} loss={loss:.4f} gpu={os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'}")
Path(os.environ.get("GPUHOP_OUT", "."), "metrics.json").write_text(json.dumps({"loss": loss}))
