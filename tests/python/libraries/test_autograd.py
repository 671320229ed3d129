"""`vramscope holders` on the real PyTorch, IPython, transformers and Lightning, with tensors on the CPU."""

import os
from typing import TYPE_CHECKING

from world import MIB, PYTHON, ROOT, VRAMSCOPE, Job, run, within

if TYPE_CHECKING:
    # The jobs have these names.
    import threading

    import torch


def start(*code):
    # Without this the libraries would be compiled again.
    del os.environ["PYTHONPYCACHEPREFIX"]
    prelude = "import threading, torch, on_cpu; on_cpu.attach(); MIB = 1 << 20"
    path = str(ROOT / "tests/jobs/libraries")
    return Job([VRAMSCOPE, "run", "--", PYTHON], prelude, *code, PYTHONPATH=path, OMP_NUM_THREADS="1")


def report(job, flags=""):
    found = run(f"holders {job.pid} --json --timeout 120 {flags}").json()
    assert found["partial"] is None and not found["opaque_graphs"]
    return found


def row_of(found, words):
    """The largest row that has a path with these words."""
    matching = [row for row in found["holders"] if any(words in path for path in row["paths"])]
    assert matching, found
    return matching[0]


@within("two-gpus")
def test_graphs_are_followed_without_running_a_hook_or_a_subclass():
    def program():
        import gc

        ran = []

        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, *rest):
                ran.append(function.__name__)
                return super().__torch_function__(function, *rest)

        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.sum()

        weight = torch.ones(1, requires_grad=True)
        loud = torch.empty(6 * MIB).as_subclass(Loud)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: ran.append("unpack") or x):
            hooked = (weight.expand(MIB) + 1).sin().sin().sum()
        custom = Sum.apply(weight.expand(5 * MIB) + 1)
        view = torch.empty(10 * MIB)[:10]
        sparse = torch.eye(4).to_sparse()
        gc.collect()
        gc.disable()
        cycle = [torch.empty(3 * MIB)]
        cycle.append(cycle)
        del cycle
        ran.clear()

    job = start(program)
    found = report(job, "--garbage")
    assert row_of(found, "view")["pinned_by_views"] == 40 * MIB
    assert row_of(found, "loud")["bytes"] == 24 * MIB
    assert row_of(found, "custom")["autograd"] == 20 * MIB
    assert row_of(found, "hooked")["autograd"] == 8 * MIB
    # The first look has left each storage a Python object, which the second must not take for a holder.
    assert found["garbage"] == report(job, "--garbage")["garbage"] == 12 * MIB
    assert job.run("ran") == []


@within("two-gpus")
def test_stored_losses_from_several_threads_hold_their_graphs_until_the_backward_pass():
    def program():
        weight, losses = torch.ones(1, requires_grad=True), []
        for _ in range(5):
            # Each thread numbers its nodes from 0, and `sin` saves its input of 4 MiB.
            thread = threading.Thread(target=lambda: losses.append((weight.expand(MIB) + 1).sin().sum()))
            thread.start()
            thread.join()

    job = start(program)
    assert row_of(report(job), "losses")["autograd"] == 20 * MIB
    job.run("losses[0].backward(); losses[1] = losses[1].detach()")
    assert row_of(report(job), "losses")["autograd"] == 12 * MIB
    assert job.run("sum(losses[2:]).backward(); weight.grad.item() < 0")


@within("two-gpus")
def test_a_notebooks_output_and_traceback_are_named():
    def notebook():
        import contextlib
        import io

        from IPython.core.interactiveshell import InteractiveShell

        def cell(code):
            with contextlib.redirect_stdout(io.StringIO()):
                InteractiveShell.instance().run_cell(code, store_history=True)

        cell("import torch; weight = torch.ones(1, requires_grad=True)")
        cell("(weight.expand(3 << 20) + 1).sin().sum()")

    job = start(notebook)
    assert row_of(report(job), "Out[2]")["autograd"] == 12 * MIB
    job.run("cell('def step(): batch = torch.empty(2 << 20); 1 / 0'); cell('step()')")
    parts = row_of(report(job), "the traceback of cell 4")["parts"]
    assert {"path": 'the traceback of cell 4 → step() local "batch"', "bytes": 8 * MIB} in parts


@within("two-gpus")
def test_a_transformers_output_holds_what_autograd_says_it_saved():
    def program():
        from transformers import GPT2Config, GPT2LMHeadModel

        # The default activation multiplies by Python numbers, which are saved without calling the hooks.
        sizes = dict(n_layer=2, n_embd=64, n_head=2, vocab_size=512, n_positions=128)
        model = GPT2LMHeadModel(GPT2Config(**sizes, activation_function="gelu"))
        saved = {}

        def storages(tensors):
            return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}

        def note(tensor):
            saved.update(storages([tensor]))
            return tensor.detach()

        def forward():
            tokens = torch.zeros(8, 128, dtype=torch.long)
            return model(tokens, labels=tokens).loss

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = forward()
        weights = storages(model.parameters())
        activations = {address: size for address, size in saved.items() if address not in weights}

        def in_blocks(sizes):
            return sum(-(-size // 512) * 512 for size in sizes.values())

    job = start(program)
    activations, weights = job.run("in_blocks(activations), in_blocks(weights)")
    assert activations > 10 * MIB
    # The loss itself is one block.
    assert report(job)["named"] == activations + weights + 512
    # The graph is the same without the hooks, which only served to count.
    job.run("loss = forward()")
    assert activations <= row_of(report(job), "loss")["autograd"] <= activations + weights
    job.run("loss = loss.item()")
    assert [(row["paths"], row["bytes"]) for row in report(job)["holders"]] == [(["model"], weights)]


@within("two-gpus")
def test_outputs_that_a_lightning_module_keeps_are_named_and_training_survives_walks():
    def program():
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
                self.outputs = []

            def training_step(self, batch):
                if len(self.outputs) < 3:
                    # This graph is never part of a backward pass, so it keeps its 4 MiB.
                    self.outputs.append((self.weight.expand(MIB) + 1).sin().mean())
                else:
                    leaked.set()
                return (self.weight * batch).square().sum()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        model, leaked = Model(), threading.Event()
        trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=-1)
        batches = torch.utils.data.DataLoader(torch.ones(100, 1))
        training = threading.Thread(target=trainer.fit, args=(model, batches))
        training.start()
        leaked.wait()

    job = start(program)
    steps = job.run("trainer.global_step")
    for _ in range(3):
        run(f"holders {job.pid} --timeout 10").ok()
    assert job.run("training.is_alive() and trainer.global_step") > steps
    job.run("trainer.should_stop = True; training.join()")
    row = report(job)["holders"][0]
    assert (row["paths"], row["autograd"]) == (["model.outputs"], 12 * MIB)
