"""Leaks in Lightning, torchmetrics, transformers, DDP, the compiler, CuPy and JAX. `judge` runs each body as a script."""

from judge import leak


@leak(["model.outs"], "collection")
def a_lightning_module_keeps_its_outputs():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.outs = nn.Linear(8, 4096), []

        def training_step(self, batch):
            out = self.layer(batch)
            self.outs.append(out.detach())
            if len(self.outs) == 8:
                del out
                look()
                self.outs.clear()
                remedied()
                raise StopIteration
            return out.sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model()
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4096, 8), batch_size=512))


@leak(["score.preds", "score.target"], "metric")
def a_metric_is_never_reset():
    from torchmetrics.classification import BinaryAUROC

    score = BinaryAUROC().to(DEVICE)
    for _ in range(6):
        score.update(block(2), block(2).long())
    look()
    score.reset()


@leak(["model", "trainer"], "model", "optimizer")
def a_trainers_model():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=16384, n_positions=16))
    settings = TrainingArguments(
        "out", max_steps=2, use_cpu=DEVICE == "cpu", report_to=[], save_strategy="no"
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": [1] * 8, "labels": [1] * 8}] * 16)
    trainer.train()
    look()
    del model, trainer


@leak(["model", "trainer"], "model", "optimizer")
def a_trainers_compiled_model():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=256, n_head=4, vocab_size=65536, n_positions=16))
    settings = TrainingArguments(
        "out",
        max_steps=2,
        use_cpu=DEVICE == "cpu",
        report_to=[],
        save_strategy="no",
        torch_compile_backend="aot_eager",
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": [1] * 8, "labels": [1] * 8}] * 16)
    trainer.train()
    look()
    del model, trainer


@leak(['evaluation_loop() local "all_preds".tensors'], "variable")
def evaluate_joins_its_logits():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class LookAtTheEnd(TrainerCallback):
        steps = 0

        def on_prediction_step(self, *_, **__):
            self.steps += 1
            if self.steps == 40:
                look()
                raise InterruptedError

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=1, vocab_size=8192, use_cache=False))
    settings = TrainingArguments("out", use_cpu=DEVICE == "cpu", report_to=[])
    trainer = Trainer(model, settings, compute_metrics=lambda _: {}, callbacks=[LookAtTheEnd()])
    try:
        trainer.evaluate([{"input_ids": [1] * 8, "labels": [1] * 8}] * 320)
    except InterruptedError:
        pass


@leak(
    [f"generate() local …layers[*].{part}" for part in ("keys", "values")],
    "kv_cache",
    "activations",
)
def a_long_generation():
    from transformers import GPT2Config, GPT2LMHeadModel

    def look_then_stop(tokens, scores, **_):
        if tokens.shape[1] == 130:
            look()
            raise InterruptedError
        return torch.zeros(len(tokens), dtype=torch.bool, device=DEVICE)

    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=64)).to(DEVICE).eval()
    try:
        model.generate(
            torch.ones(96, 126, dtype=torch.long, device=DEVICE),
            max_new_tokens=9,
            stopping_criteria=[look_then_stop],
        )
    except InterruptedError:
        pass


@leak(["wrapper.reducer"], "buckets", "gradients", only_on="cuda")
def a_model_is_moved_off_the_gpu_under_ddp():
    import tempfile

    store = torch.distributed.FileStore(tempfile.mktemp(dir="."), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    net = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(5)]).to(DEVICE)
    wrapper = nn.parallel.DistributedDataParallel(net)
    for _ in range(3):
        wrapper(block(1).view(-1, 2048)).sum().backward()
    net.to("cpu")
    look()
    del wrapper


@leak(None, "sent", only_on="cuda")
def a_tensor_is_sent_to_another_process():
    import pickle
    import subprocess
    import sys
    from multiprocessing.reduction import ForkingPickler

    import torch.multiprocessing

    receive = "import pickle, sys; x = pickle.load(sys.stdin.buffer); print(flush=True); input(); del x"
    receiver = subprocess.Popen(
        [sys.executable, "-c", receive], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    receiver.stdin.write(ForkingPickler.dumps(block(200), pickle.HIGHEST_PROTOCOL))
    receiver.stdin.flush()
    receiver.stdout.readline()
    look()
    receiver.communicate(b"\n")
    torch.cuda.ipc_collect()


@leak(["images"], "collection", only_on="cuda")
def cupy_arrays():
    import cupy

    images = [cupy.empty(20 << 20, cupy.uint8) for _ in range(4)]
    look()
    del images


@leak(["borrowed"], "variable", only_on="cuda")
def a_tensor_is_lent_to_cupy():
    import cupy

    borrowed = cupy.from_dlpack(block(40))
    look()
    del borrowed


@leak(["CuPy's FFT plan cache"], "fft_plans", only_on="cuda")
def cupy_keeps_its_fft_plans():
    import cupy

    for length in (1_000_003, 2_000_003, 3_000_017):
        cupy.fft.fft(cupy.empty(length, cupy.complex64))
    look()
    cupy.fft.config.get_plan_cache().clear()


@leak(["images"], "collection", only_on="cuda")
def jax_arrays():
    import os

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy

    images = [jax.device_put(numpy.zeros(8 << 20, "float32")).block_until_ready() for _ in range(4)]
    look()
    del images


@leak(["params"], "model", "weights", only_on="cuda")
def jax_weights():
    import os

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    params = jax.block_until_ready({name: {"w": jax.numpy.ones((2048, 2048))} for name in "abcd"})
    look()
    del params


@leak(["state"], "model", "optimizer", only_on="cuda")
def the_state_of_a_jax_optimizer():
    import os

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import optax

    tree = {"params": {name: jax.numpy.ones((2048, 2048)) for name in "abcd"}}
    state = jax.block_until_ready(optax.adam(0.1).init(tree))
    look()
    del state


@leak(["the flat parameters of dropped FSDP models"], "flat_parameters")
def fsdp_models_are_dropped():
    import gc
    import tempfile

    from torch.distributed.fsdp import FullyShardedDataParallel

    store = torch.distributed.FileStore(tempfile.mktemp(dir="."), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    for keeps_originals in (False, True, False):
        net = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))
        net = FullyShardedDataParallel(net, device_id=block(0).device, use_orig_params=keeps_originals)
        net(block(1).view(-1, 2048)).sum().backward()
        torch.optim.SGD(net.parameters()).step()
    del net
    look()
    [
        vars(p).clear()
        for p in gc.get_objects()
        if type(p) is torch.nn.Parameter and hasattr(p, "_is_flat_param")
    ]


@leak(["out"], "activations", "activations")
def an_output_keeps_its_graph_and_a_small_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=8192)).to(DEVICE)
    out = model(torch.ones(16, 128, dtype=torch.long, device=DEVICE))
    look()
    del out


@leak(["model"], "model", "weights", only_on="cpu")
def a_quantised_models_scales_are_weights():
    import bitsandbytes

    layers = [bitsandbytes.nn.Linear4bit(2048, 2048, compress_statistics=False) for _ in range(6)]
    model = nn.Sequential(*layers).to(DEVICE)
    del layers
    look()
    del model


@leak(['request() local "tokens"'], "variable", only_on="cpu")
def a_greenlet_is_suspended():
    import gevent

    def request():
        tokens = block(40)
        gevent.sleep(3600)

    waiting = gevent.spawn(request)
    gevent.sleep(0.01)
    look()
    waiting.kill()
    gevent.sleep(0.01)  # Its event loop has the error that killed it until then.
    del waiting


@leak(['…kernel_for_the_test() closure "table"'], "variable")
def an_operators_kernel_keeps_a_table():
    def register(table):
        def kernel_for_the_test(x):
            return x + table[0]

        torch.ops.aten.sin.default.py_kernels["unused"] = kernel_for_the_test

    register(block(200))
    look()
    del torch.ops.aten.sin.default.py_kernels["unused"]
