"""`report` and searches read what the real loggers write."""

import pytest

import training

pytestmark = pytest.mark.frameworks

EXPECTED = {
    "tensorboard": {"step": 2, "val/loss": 0.3, "exact": 1 / 3, "acc/train": 0.75, "acc/test": 0.5},
    "tensorboard_own": {"step": 2, "validation/loss": 0.3, "loss": 0.6},
    "lightning": {"step": 2, "train_loss": 2, "val_loss": 0.3},
    "wandb": {"step": 2, "val/loss": 0.3, "best_epoch": 1},
}
WANDB_SCRIPT = """
import wandb
with wandb.init(settings={"silent": True}) as run:
    assert run.config.optimizer == {"name": "adam"}
    for epoch in range(3):
        run.log({"score": run.config.lr * 1e5 + epoch})
"""


def test_the_files_of_real_loggers_give_last_values_and_the_best_epoch(hop):
    training.add_script(hop, "loggers.py")
    script = "python train.py {logger} {gpuhop.out} >/dev/null"
    hop("sweep", "--slots", 2, "--no-check", "-p", f"logger={','.join(EXPECTED)},trainer", "--", "sh", "-c", script)
    *found, of_trainer = (task["metrics"] for task in hop.json("report")["task_list"])
    assert dict(zip(EXPECTED, found, strict=True)) == EXPECTED
    assert (of_trainer["step"], of_trainer["eval_loss"]) == (3, pytest.approx(0.3))
    keys = ["min:val_loss", "min:validation/loss", "min:eval_loss"]
    lowest = hop.json("report", *(f"--sort={key}" for key in keys))["task_list"]
    found = [{key: task["metrics"][key] for key in keys if key in task["metrics"]} for task in lowest]
    either_spelling = pytest.approx(dict.fromkeys(keys[:2], 0.1))
    assert found == [either_spelling] * 4 + [pytest.approx({"min:eval_loss": 0.1})]


def test_a_script_that_only_talks_to_wandb_is_configured_and_judged(hop):
    hop.write("train.py", WANDB_SCRIPT)
    parameters = "{lr: {values: [2e-5, 1e-5]}, optimizer: {parameters: {name: {value: adam}}}}"
    search = "metric: {name: score, goal: maximize}\nearly_terminate: {type: hyperband, min_iter: 2}"
    hop.write("sweep.yaml", f"program: train.py\nmethod: grid\nparameters: {parameters}\n{search}")
    hop("sweep", "--slots", 1, "--wandb", "sweep.yaml")
    (journal,) = hop.home.rglob("journal.jsonl")
    assert '"task":1,"reports":2,"value":2,"pruned":true' in journal.read_text()
    assert hop.json("report")["best"]["value"] == 4
