"""Write metrics with the real logger that the first argument names, into the folder that the second does."""

import sys

LOSSES = [0.9, 0.1, 0.3]


def tensorboard(out):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(out) as writer:
        writer.add_text("notes", "loss=7")
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("val/loss", loss, step)
            writer.add_scalar("exact", 1 / 3, step, new_style=True, double_precision=True)
            writer.add_scalars("acc", {"train": 0.75, "test": 0.5}, step)
            writer.add_histogram("weights", torch.arange(9.0), step)


def tensorboard_own(out):
    """TensorBoard's own writer stores tensors, as TensorFlow does. The folders are those of Keras."""
    from tensorboard.summary import Writer

    for folder, scale in (("validation", 1), ("train", 2)):
        writer = Writer(f"{out}/{folder}")
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("loss", loss * scale, step)
        writer.close()


def lightning(out):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(out)
    for step, loss in enumerate(LOSSES):
        logger.log_metrics({"train_loss": 2.0}, step)
        logger.save()
        logger.log_metrics({"val_loss": loss}, step)
        logger.save()


def trainer(out):
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum() * 0 + LOSSES[max(run.state.global_step - 1, 0)]}

    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "logging_steps": 1}
    arguments = TrainingArguments(out, use_cpu=True, max_steps=3, report_to=[], disable_tqdm=True, **every_step)
    data = [{"x": torch.ones(2), "labels": 0}] * 8
    run = Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data)
    run.train()


def wandb(out):
    import wandb

    with wandb.init(dir=out, mode="offline", settings={"silent": True}) as run:
        for loss in LOSSES:
            run.log({"val": {"loss": loss}, "text": "x" * 20_000, "weights": wandb.Histogram([1, 2])})
        run.summary["best_epoch"] = 1


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
