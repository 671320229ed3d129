"""Healthy work of the kind named, until it is sent a line. Then it prints each step's seconds."""

import json
import random
import select
import sys
import time

import torch
import torchvision


def training(model, make_batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        loss = model(make_batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def resnet(size=224, batch=32):
    return training(
        torchvision.models.resnet50().cuda(), lambda: torch.randn(batch, 3, size, size, device="cuda")
    )


def launch_bound():
    return resnet(size=32, batch=2)


def transformer():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).cuda()
    return training(model, lambda: torch.randn(16, random.randrange(32, 512), 512, device="cuda"))


def compiled():
    from transformers import GPT2Config, GPT2Model

    model = torch.compile(GPT2Model(GPT2Config(n_layer=4, use_cache=False)).cuda())
    model.register_forward_hook(lambda _, __, outputs: outputs[0])
    return training(model, lambda: torch.zeros(8, 128, dtype=torch.long, device="cuda"))


def generation():
    projection = torch.nn.Linear(2048, 2048).cuda()

    @torch.no_grad()
    def step():
        cache = [torch.randn(8, 1, 2048, device="cuda") for _ in range(12)]
        for _ in range(random.randrange(200, 900)):
            for layer, past in enumerate(cache):
                cache[layer] = torch.cat([past, projection(past[:, -1:]).tanh()], 1)
            cache[-1][0, -1, 0].item()

    return step


if __name__ == "__main__":
    random.seed(0)
    step, times = globals()[sys.argv[1]](), []
    step()
    print("{}", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    print(json.dumps(times), flush=True)
