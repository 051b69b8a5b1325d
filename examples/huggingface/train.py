"""Train a tiny GPT-2 with Hugging Face's Trainer, and go on from the last checkpoint if there is one."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
counting = [list(range(start, start + 16)) for start in range(48)]
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

out = os.environ.get("GPUHOP_OUT", ".")
arguments = TrainingArguments(
    out,
    learning_rate=1e-2,
    max_steps=20,
    save_steps=10,
    logging_steps=10,
    report_to=[],
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=dataset)
trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
if trainer.is_world_process_zero():
    print(f"processes={arguments.world_size}")
trainer.accelerator.end_training()
