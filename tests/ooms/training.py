"""Jobs that run out of memory while they train."""

import os

import lightning
import models
import torch
import transformers
from cases import add_lora, case
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.optim import SGD, Adafactor, AdamW
from torch.utils.checkpoint import checkpoint


def train_language_model(job, model, batch_size, length, optimizer=AdamW, steps=3):
    words = getattr(model, "module", model).config.vocab_size
    optimizer = job.optimizer(optimizer, model.parameters())
    batch_size, length = job.change("batch", batch_size), job.length(length)
    for _ in range(steps):
        tokens = job.tokens(words, batch_size, length)
        outputs = model(input_ids=tokens, labels=tokens)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_classifier(job, model, optimizer, make_inputs, steps=3):
    for _ in range(steps):
        inputs = make_inputs()
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = F.cross_entropy(getattr(outputs, "logits", outputs), job.tokens(2, len(inputs)))
        loss.backward()
        optimizer.step()


def in_process_group(job, model):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/ranks", rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=bool(job.change("bucket_views"))
    )


@case("logits")
def large_vocabulary_with_a_batch_of_one(job):
    train_language_model(job, models.llama(job, words=150_000, width=512, layers=4), 1, 4096)


@case("logits")
def large_vocabulary_with_checkpointing_on(job):
    model = models.llama(job, words=150_000, width=512)
    model.gradient_checkpointing_enable()
    train_language_model(job, model, 8, 1024)


@case("logits")
def only_the_graph_has_the_inputs_in_the_backward_pass(job):
    words, batch_size, length = job.small(32_000), job.change("batch", 24), job.length(512)
    model = job.build(lambda: nn.Sequential(nn.Embedding(words, 64), nn.Linear(64, words)))
    optimizer = job.optimizer(AdamW, model.parameters())
    chunk = job.change("chunked_loss")

    def loss_of(hidden):
        return F.cross_entropy(model[1](hidden), job.tokens(words, len(hidden)))

    for _ in range(2):
        hidden = model[0](job.tokens(words, batch_size, length)).flatten(0, 1)
        if chunk:
            loss = sum(checkpoint(loss_of, each, use_reentrant=False) for each in hidden.split(chunk))
        else:
            loss = loss_of(hidden)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@case("attention")
def eager_attention_on_one_long_sequence(job):
    train_language_model(job, models.llama(job, words=8000, width=512, attention="eager"), 1, 4096)


@case("temporaries")
def adamw_with_foreach(job):
    train_language_model(job, models.llama(job, words=4000, layers=14, dtype=torch.float32), 1, 64)


@case("activations")
def sgd_with_a_large_batch(job):
    model, batch_size, side = models.resnet(job), job.change("batch", 128), job.side(224)
    optimizer = job.optimizer(SGD, model.parameters(), lr=0.1, momentum=0.9)
    train_classifier(job, model, optimizer, lambda: job.floats(batch_size, 3, side, side))


@case("activations")
def adafactor_with_a_large_batch(job):
    model, batch_size, length = (
        job.build(models.Encoder, job.small(512), 12),
        job.change("batch", 48),
        job.length(512),
    )
    train_classifier(
        job, model, job.optimizer(Adafactor, model.parameters()), lambda: job.tokens(1000, batch_size, length)
    )


@case("activations")
def a_batch_forty_times_too_large(job):
    model, batch_size, length = (
        job.build(models.Encoder, job.small(512), 24),
        job.change("batch", 320),
        job.length(256),
    )
    train_classifier(
        job, model, job.optimizer(AdamW, model.parameters()), lambda: job.tokens(1000, batch_size, length)
    )


@case("activations", "logits")
def gpt2_in_float32(job):
    train_language_model(job, models.gpt2(job), 16, 256)


@case("activations", "logits")
def gpt2_under_autocast(job):
    model, batch_size = models.gpt2(job), job.change("batch", 16)
    optimizer = job.optimizer(AdamW, model.parameters())
    for _ in range(3):
        tokens = job.tokens(1000, batch_size, job.length(256))
        with torch.autocast(job.device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@case("activations")
def checkpointing_that_does_nothing_in_eval_mode(job):
    model = models.llama(job, words=2000, layers=12)
    model.gradient_checkpointing_enable()
    train_language_model(job, model.train(bool(job.change("train_mode"))), 16, 512)


@case("activations")
def bert_under_trainer(job):
    model, length = models.bert(job), job.length(256)
    examples = [{"input_ids": [1] * length, "labels": 0}] * 192
    arguments = models.trainer_arguments(
        job, per_device_train_batch_size=job.change("batch", 64), max_steps=3
    )
    transformers.Trainer(model, arguments, train_dataset=examples).train()


@case("activations")
def unet_under_lightning(job):
    class Segmenter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.build(models.UNet, job.small(64))

        def training_step(self, images):
            return self.net(images).square().mean()

        def configure_optimizers(self):
            return job.optimizer(AdamW, self.parameters())

    side = job.side(256)
    image = torch.randn(3, side, side)
    loader = torch.utils.data.DataLoader([image] * 96, batch_size=job.change("batch", 32))
    options = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    alone = LightningEnvironment()
    lightning.Trainer(accelerator=job.device, max_steps=3, plugins=[alone], **options).fit(
        Segmenter(), loader
    )


@case("activations")
def two_views_of_each_image(job):
    model, batch_size, side = models.resnet(job), job.change("batch", 96), job.side(224)
    optimizer = job.optimizer(AdamW, model.parameters())
    for _ in range(3):
        first, second = job.floats(batch_size, 3, side, side), job.floats(batch_size, 3, side, side)
        one = model(first).logits
        other = model(second).logits
        (one - other).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@case("activations")
def a_cell_that_is_unrolled_over_time(job):
    class Unrolled(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.gate, self.head = nn.Linear(2 * width, 4 * width), nn.Linear(width, 2)

        def forward(self, sequences):
            state = torch.zeros_like(sequences[:, 0, :])
            for inputs in sequences.unbind(1):
                keep, new, show, _ = self.gate(torch.cat([inputs, state], 1)).sigmoid().chunk(4, 1)
                state = (keep * state + new).tanh() * show
            return self.head(state)

    width = job.small(2048)
    model, batch_size = job.build(Unrolled, width), job.change("batch", 1024 if job.on_gpu else 128)
    train_classifier(
        job, model, job.optimizer(AdamW, model.parameters()), lambda: job.floats(batch_size, 128, width)
    )


@case("activations", "logits")
def one_batch_is_much_longer_than_the_others(job):
    model, batch_size = models.llama(job, words=8000), job.change("batch", 8)
    optimizer = job.optimizer(AdamW, model.parameters())
    for length in [128] * (150 if job.on_gpu else 10) + [2048, 128]:
        tokens = job.tokens(1000, batch_size, min(job.small(length), job.length(2048)))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@case("kept")
def a_smaller_batch_is_tried_inside_the_handler(job):
    model, length = job.build(models.Encoder, job.small(512), 12), job.length(512)
    optimizer = job.optimizer(AdamW, model.parameters())

    def attempt(batch_size):
        train_classifier(job, model, optimizer, lambda: job.tokens(1000, batch_size, length))

    try:
        attempt(32)
    except torch.OutOfMemoryError:
        if not job.change("leave_handler"):
            attempt(job.change("batch", 4))
    else:
        raise AssertionError("the first batch was meant to fail")
    attempt(4)


@case("kept", on_cpu=False)
def a_state_dict_is_left_on_the_gpu(job):
    model = models.llama(job, words=4000, layers=13, dtype=torch.float32)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    backup = {name: each.clone() for name, each in state.items()}
    model.load_state_dict(state)
    if job.drops("state"):
        del state
    if job.drops("backup"):
        del backup
    train_language_model(job, model, 2, 256, lambda each, **_: AdamW(each, fused=True))


@case("activations", "logits", room=24, on_cpu=False)
def llama_1b_in_full(job):
    train_language_model(job, models.llama_1b(job), 32, 512)


@case("logits", room=24, on_cpu=False)
def llama_1b_with_lora_and_checkpointing(job):
    model = add_lora(models.llama_1b(job))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    train_language_model(job, model, 32, 1024)


@case("activations", "logits", room=24, on_cpu=False)
def llama_1b_under_ddp(job):
    train_language_model(job, in_process_group(job, models.llama_1b(job)), 16, 512)


@case("activations", "logits", room=6, on_cpu=False)
def a_compiled_llama(job):
    train_language_model(job, torch.compile(models.llama(job, layers=4), dynamic=False), 64, 1024)


@case("logits", "activations", on_cpu=False)
def the_backward_pass_of_ddp(job):
    train_language_model(job, in_process_group(job, models.llama(job, layers=4)), 11, 512)


@case("model", room=None)
def adamw_on_weights_that_fill_a_third_of_the_gpu(job):
    layers = torch.cuda.get_device_properties(0).total_memory // (3 << 30)
    train_language_model(job, models.llama(job, width=4096, layers=layers, dtype=torch.float32), 1, 128)


@case("logits", "activations", room=12, on_cpu=False)
def a_limit_of_12_gib_and_a_step_that_no_gpu_has_room_for(job):
    train_language_model(job, models.llama(job), 256, 1024)
