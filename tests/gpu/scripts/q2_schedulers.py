"""Three lists reach the same parameters. Each line of input names globals to delete."""

import json
import sys

import torch
import torchvision


def train(model, optimizer):
    model(torch.randn(8, 3, 64, 64, device="cuda")).sum().backward()
    optimizer.step()


models = [torchvision.models.resnet50().cuda() for _ in range(3)]
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 10) for optimizer in optimizers]
list(map(train, models, optimizers))
while True:
    torch.cuda.empty_cache()
    print(json.dumps(torch.cuda.memory_allocated()), flush=True)
    for name in (sys.stdin.readline() or sys.exit()).split():
        del globals()[name]
