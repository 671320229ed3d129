"""The jobs that `allocator.py` compares. Each prints a line when it is ready, then answers each line."""

from __future__ import annotations

import ctypes
import json
import lzma
import pathlib
import random
import subprocess
import sys
import tempfile
import time
from typing import Callable

import torch

HERE = pathlib.Path(__file__).resolve().parent
MIB = 1 << 20

Measure = Callable[[], object]


def timed_training(model: torch.nn.Module, loss_of_batch: Callable[[], torch.Tensor], steps: int) -> Measure:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def seconds_per_step() -> list[float]:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            loss_of_batch().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return [(time.perf_counter() - started) / steps, torch.cuda.max_memory_reserved()]

    return seconds_per_step


def resnet() -> Measure:
    import torchvision

    model = torchvision.models.resnet50().cuda()
    return timed_training(
        model, lambda: model(torch.randn(64, 3, 224, 224, device="cuda")).square().mean(), 8
    )


def gpt2() -> Measure:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())

    def loss() -> torch.Tensor:
        # The lengths never repeat as a sequence, and are the same in both jobs.
        tokens = torch.randint(50257, (8, random.randrange(64, 768)), device="cuda")
        return model(tokens, labels=tokens).loss

    return timed_training(model, loss, 6)


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def trace(path: str) -> Measure:
    with lzma.open(path, "rt") as lines:
        events = [line.split() for line in lines if line[0] in "af"]

    def replay() -> list[int]:
        live, requested, peak = {}, 0, 0
        for kind, name, *rest in events:
            if kind == "a":
                live[name] = block(int(rest[0]))
                requested += int(rest[0])
                peak = max(peak, requested)
            elif name in live:
                requested -= live.pop(name).numel()
        return [torch.cuda.max_memory_reserved(), peak]

    return replay


def share() -> Measure:
    def returned() -> float:
        big = [block(1000 * MIB) for _ in range(4)]
        del big
        kept = [block(random.randint(1, 30 * MIB)) for _ in range(200)][::9]
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        return (before - torch.cuda.memory_reserved()) / (before - sum(each.numel() for each in kept))

    return returned


def loop(library: str) -> Measure:
    package = pathlib.Path(torch.__file__).parent
    # CUDA's headers come with PyTorch's wheels, with Triton's or with a toolkit.
    includes = [package / "include", HERE.parent / "include", *package.parent.glob("nvidia/*/include")]
    includes += ["/usr/local/cuda/include", package.parent / "triton/backends/nvidia/include"]
    with tempfile.TemporaryDirectory() as directory:
        command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-o", f"{directory}/loop.so"]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += [*(f"-I{path}" for path in includes), HERE / "allocator_loop.cpp", library]
        subprocess.run([*command, f"-L{package / 'lib'}", "-lc10_cuda", "-lc10"], check=True)
        built = ctypes.CDLL(f"{directory}/loop.so")
    built.time_ours.restype = built.time_pytorch.restype = ctypes.c_double

    def nanoseconds() -> list[float]:
        block(1)
        return [built.time_ours(), built.time_pytorch()]

    return nanoseconds


if __name__ == "__main__":
    # Libraries may print, and the answers need the output to themselves.
    answers, sys.stdout = sys.stdout, sys.stderr
    measure = globals()[sys.argv[1]](*sys.argv[2:])
    random.seed(0)
    print("{}", file=answers, flush=True)
    for _ in sys.stdin:
        print(json.dumps(measure()), file=answers, flush=True)
