"""Train a small PyTorch classifier on two spirals, on the task's GPU if it has one."""

import argparse
import json
import os
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
labels = torch.arange(512, device=device) % 2
radius = torch.rand(512, device=device)
angle = 6 * radius + torch.pi * labels
points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)

layers = [torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
for _ in range(300):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(points), labels)
    loss.backward()
    optimizer.step()

metrics = {"loss": loss.item(), "accuracy": (model(points).argmax(1) == labels).float().mean().item()}
print(json.dumps(metrics))
out = Path(os.environ.get("GPUHOP_OUT", "."))
torch.save(model.state_dict(), out / "model.pt")
(out / "metrics.json").write_text(json.dumps(metrics))
