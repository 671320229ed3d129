"""What the stand-in PyTorch only imitates, checked on a real one. A build for the CPU will do."""

import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint
from vramscope._runtime import main_thread
from vramscope.frameworks.torch.graphs import Graphs
from vramscope.holders import report
from world import ROOT


@pytest.fixture
def look(torch_in_ram):
    return lambda: report.explain_here(60, garbage=False)


@pytest.mark.parametrize("holder", [lambda tensor: tensor[3:], torch.Tensor.untyped_storage])
def test_reading_a_lazy_clone_leaves_it_shared(holder, look):
    original = torch.ones(1 << 20)
    clone = original._lazy_clone()
    held = [holder(original), holder(clone)]
    row = look()["holders"][0]
    assert (row["bytes"], len(row["paths"]), len(held)) == (4 << 20, 3, 2)
    assert torch._C._is_cow_tensor(original) and torch._C._is_cow_tensor(clone)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_pre_hook"])
def test_a_look_from_inside_a_pass_names_its_activations(hook, look):
    net, seen = (
        torch.nn.Sequential(
            *[each for _ in range(3) for each in (torch.nn.Linear(256, 256), torch.nn.Tanh())]
        ),
        [],
    )
    getattr(net[5], hook)(lambda *_: seen.append(look()))
    net(torch.ones(4096, 256)).sum().backward()
    # The input, and what each of the three activation functions gave out.
    assert 16 << 20 <= seen[0]["by_kind"]["activations"] <= 21 << 20
    assert seen[0]["holders"][0]["cause"] == "step"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointings_own_variables_are_never_named(is_reentrant, look):
    layers, seen = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(4)], []

    def forward(x):
        for layer in layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=is_reentrant)
        return x.sum()

    layers[2][0].register_forward_hook(lambda *_: seen.append(look()))
    forward(torch.ones(4096, 256, requires_grad=True)).backward()
    _, recomputing = seen
    assert recomputing["holders"][0]["paths"] == ["the step under way"]
    said = str([(row["paths"], row["advice"]) for row in recomputing["holders"]])
    assert not any(word in said for word in ("unpack_hook", "apply()", "ctx", "no_grad")), said


def test_a_look_gives_a_tensor_no_storage_object_and_no_attributes(look):
    tensor = torch.ones(1 << 20)
    before = gc.get_referents(tensor), torch._C._storage_Use_Count(torch._C._storage_address(tensor))
    assert look()["named"] >= tensor.nbytes
    assert (
        gc.get_referents(tensor),
        torch._C._storage_Use_Count(torch._C._storage_address(tensor)),
    ) == before


def test_naming_recorded_frames_imports_nothing():
    program = """if True:
        import sys, torch
        from vramscope.frameworks.torch.snapshots import without_lazy_imports
        recorded, before = torch._C._profiler.gather_traceback(True, False, False), set(sys.modules)
        with without_lazy_imports():
            assert torch._C._profiler.symbolize_tracebacks([recorded])[0][0]["line"] == 4
        assert set(sys.modules) == before and torch._inductor
    """
    subprocess.run([sys.executable, "-B", "-c", program], cwd=ROOT / "assets/python", check=True)


def test_an_fx_graph_is_left_to_the_deeper_search(look):
    graph = torch.fx.Graph()
    graph.placeholder("x").meta["output"] = torch.ones(3 << 20)
    # Earlier tests may have left memory in this process too.
    sizes = [
        [row["bytes"] for row in found["holders"] if 'local "graph"' in row["paths"][0]]
        for found in (look(), report.explain_here(60))
    ]
    assert sizes == [[], [12 << 20]]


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
