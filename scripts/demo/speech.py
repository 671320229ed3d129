"""The demo's job that leaks: it keeps each validation loss, and with it that pass's graph."""

import itertools
import time

import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 6).cuda())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
losses = []


def spectrogram(batch_size: int) -> torch.Tensor:
    return torch.fft.rfft(torch.randn(batch_size, 256, 1022, device="cuda")).abs()


for step in itertools.count():
    model(spectrogram(48)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        losses.append(model.module(spectrogram(2)).square().mean())
    time.sleep(0.05)
