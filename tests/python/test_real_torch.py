"""What the stand-in PyTorch only imitates, checked on a real one. A build for the CPU will do."""

import pathlib
import sys

import pytest
import torch

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "assets" / "python"))

from vramscope import _objects, _pacer, _torch_graphs, _torch_tensors


@pytest.mark.parametrize("holder", [lambda tensor: tensor[3:], torch.Tensor.untyped_storage])
def test_reading_a_lazy_clone_leaves_it_shared(holder, monkeypatch):
    monkeypatch.setattr(_torch_tensors, "_DEVICE", "cpu")
    original = torch.ones(1000)
    address = original.data_ptr()
    clone = original._lazy_clone()
    tensors = _torch_tensors.Tensors(_pacer.Pacer(float("inf"), lambda _: None))
    for item in map(holder, (original, clone)):
        assert tensors.storage(item, _objects.Kind(type(item)))[:2] == (address, 4000)
    assert torch._C._is_cow_tensor(original) and torch._C._is_cow_tensor(clone)


def test_every_way_to_begin_or_end_a_capture_is_followed():
    methods = [
        (cls, name)
        for cls in (torch.cuda.CUDAGraph, torch.accelerator.Graph)
        for name in dir(cls)
        if name.startswith(("capture_begin", "capture_end"))
    ]
    before = [getattr(*method) for method in methods]
    _torch_graphs.Graphs(torch)
    assert len(methods) >= 4
    assert [getattr(*method).__wrapped__ for method in methods] == before
