"""Each trial stores its loss with its graph. A line of input ends the trials, and another deletes the losses."""

import json
import select
import sys

import torch

model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).cuda()


def report():
    print(json.dumps(torch.cuda.memory_allocated()), flush=True)


def search():
    losses = []
    while not select.select([sys.stdin], [], [], 0.25)[0]:
        losses.append(model(torch.randn(1024, 512, device="cuda")).square().mean())
    sys.stdin.readline()
    report()
    sys.stdin.readline()
    del losses
    report()


search()
