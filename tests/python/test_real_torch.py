"""What the stand-in PyTorch only imitates, checked on a real one. A build for the CPU will do."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from vramscope.agent import main_thread
from vramscope.agent.pacer import Pacer
from vramscope.frameworks.torch_graphs import Graphs
from vramscope.frameworks.torch_segments import Blocks
from vramscope.holders.objects import Kind
from vramscope.holders.report import explain
from vramscope.holders.tensors import Tensors


@pytest.mark.parametrize("holder", [lambda tensor: tensor[3:], torch.Tensor.untyped_storage])
def test_reading_a_lazy_clone_leaves_it_shared(holder, monkeypatch):
    monkeypatch.setattr("vramscope.holders.tensors.DEVICE_TYPE", "cpu")
    original = torch.ones(1000)
    address = original.data_ptr()
    clone = original._lazy_clone()
    tensors = Tensors(Pacer(float("inf"), lambda _: None))
    for item in map(holder, (original, clone)):
        assert tensors.storage(item, Kind(type(item)))[:2] == (address, 4000)
    assert torch._C._is_cow_tensor(original) and torch._C._is_cow_tensor(clone)


def test_a_stored_loss_is_charged_with_what_its_graph_saved(monkeypatch):
    monkeypatch.setattr("vramscope.holders.tensors.DEVICE_TYPE", "cpu")
    losses = [torch.ones(1 << 20, requires_grad=True).exp().sum()]
    # The walk skips its own thread's variables. With no snapshot, a storage counts as its size.
    with ThreadPoolExecutor() as agent:
        report = agent.submit(explain, lambda: Blocks(None), time.time() + 60, False, time.sleep).result()
    row = report["holders"][0]
    assert row["paths"][0].endswith('local "losses"') and losses
    # The graph keeps the input and the result of `exp`, of 4 MiB each.
    assert (row["autograd"], report["partial"]) == (8 << 20, None)


def test_every_way_to_begin_or_end_a_capture_is_followed():
    methods = [
        (cls, name)
        for cls in (torch.cuda.CUDAGraph, torch.accelerator.Graph)
        for name in dir(cls)
        if name.startswith(("capture_begin", "capture_end"))
    ]
    before = [getattr(*method) for method in methods]
    Graphs(torch)
    assert len(methods) >= 4
    assert [getattr(*method).__wrapped__ for method in methods] == before


def test_a_call_on_the_main_thread_is_not_compiled_with_the_jobs_function():
    graphs, tensor = [], torch.ones(2)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def add(tensor=tensor):
        return tensor + 1

    with ThreadPoolExecutor(1) as agent:
        # This leaves the compiler's hook on, as the eager parts of a compiled function do.
        @torch.compiler.disable(recursive=False)
        def wait():
            future = agent.submit(main_thread.run, add, 30, time.sleep)
            while not future.done():
                time.sleep(0)
            return future

        future = torch.compile(lambda: wait(), backend=backend)()
    assert future.result().tolist() == [2, 2] and not graphs
