"""Train a small regression model with Lightning, and go on from the last checkpoint if there is one."""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def batches(count):
    return torch.utils.data.DataLoader(torch.randn(32 * count, 8), batch_size=32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    lightning.seed_everything(0)

    out = os.environ.get("GPUHOP_OUT", ".")
    checkpoints = ModelCheckpoint(out, save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(max_epochs=args.epochs, default_root_dir=out, callbacks=[checkpoints])
    trainer.fit(Model(args.lr), batches(32), batches(4), ckpt_path="last")
