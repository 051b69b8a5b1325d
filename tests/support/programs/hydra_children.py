"""A Hydra program whose child processes start it again: those of `multiprocessing`, and Lightning's second rank."""

import multiprocessing
from pathlib import Path

import hydra


def square(n):
    return n * n


@hydra.main(version_base=None, config_path="conf")
def main(config):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        squared = pool.apply_async(square, [config.x]).get(60)

    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            Path(f"rank{self.global_rank}").write_text(f"{squared} {config.model.depth}")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))


if __name__ == "__main__":
    main()
