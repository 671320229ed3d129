"""A Trainer that pauses between two steps and in a forward pass. At each it prints the truth, and waits for a line."""

import json
import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

out, sys.stdout = sys.stdout, sys.stderr


def size(tensors):
    storages = (each.untyped_storage() for each in tensors if each is not None and each.is_cuda)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def pause():
    truth = {
        "weights": size([*model.parameters(), *model.buffers()]),
        "gradients": size(each.grad for each in model.parameters()),
        "optimizer": size(value for state in trainer.optimizer.state.values() for value in state.values()),
    }
    print(json.dumps(truth), file=out, flush=True)
    sys.stdin.readline()


class Pauses(TrainerCallback):
    def on_step_end(self, settings, state, control, **_):
        if state.global_step == 2:
            pause()
            # The second of these comes with the first batch's gradients in place.
            model.transformer.h[8].register_forward_hook(lambda *_: pause())


with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config())
settings = TrainingArguments(
    tempfile.mkdtemp(),
    max_steps=3,
    gradient_accumulation_steps=2,
    bf16=True,
    report_to=[],
    save_strategy="no",
)
trainer = Trainer(
    model, settings, train_dataset=[{"input_ids": [1] * 256, "labels": [1] * 256}] * 64, callbacks=[Pauses()]
)
trainer.train()
