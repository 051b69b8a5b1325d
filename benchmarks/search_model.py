"""A small PyTorch model for `search.py`. As a script it only prints; Ray Tune calls `train`."""

import sys

import torch

EPOCHS = 27


def train(lr, width, decay, report):
    """Fit a two-layer network to the classes that a fixed random network gives to random points."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10, bias=False))
    x = 3 * torch.randn(12_000, 16)
    y = teacher(x).argmax(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(8000).split(64):
            loss = torch.nn.functional.cross_entropy(model(x[batch]), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            report(epoch, loss.item(), (model(x[8000:]).argmax(1) == y[8000:]).float().mean().item())


def show(epoch, loss, accuracy):
    print(f"Epoch {epoch}/{EPOCHS} | train loss: {loss:.4f} | val acc: {accuracy:.4f}")


if __name__ == "__main__":
    train(float(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), show)
