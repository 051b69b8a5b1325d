"""The tasks of `gpu.py`: train one model on made-up data. Its arguments are the model, a seed and a device."""

import itertools
import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, images):
        return (self.body(images) + self.skip(images)).relu()


def mlp(device):
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)), (512, 256), 3000


def resnet(device):
    """ResNet-18, for images of CIFAR's size."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(inputs, outputs, outputs // inputs) for inputs, outputs in itertools.pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *blocks, *head), (128, 3, 32, 32), 500


def large(device):
    """Its weights, gradients and Adam's state take half the card, and Adam's step an eighth more."""
    width = 4096
    memory = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else 1 << 30
    layers = [layer for _ in range(memory // 2 // (16 * width**2)) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10)), (256, width), 50


def main(name, seed, device="cuda"):
    torch.manual_seed(int(seed))
    with torch.device(device):
        model, shape, steps = {"mlp": mlp, "resnet": resnet, "large": large}[name](device)
        inputs, labels = torch.randn(shape), torch.randint(10, shape[:1])
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        if step % (steps // 50) == 0:
            print(f"step={step} loss={loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
