"""For each line of input, trains in a new process until its PID's file appears in a folder. Importing PyTorch once saves seconds."""

import json
import os
import sys

import torch


def train(until):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1)).cuda()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    while not until(len(losses)):
        loss = model(torch.randn(1024 + 512 * (len(losses) % 9), 256, device="cuda")).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        torch.cuda.empty_cache()  # So that every step makes requests of the driver.
        if len(losses) == 1:
            print(os.getpid(), flush=True)
    return losses


torch.optim.SGD([torch.zeros(1)], 0.01).step()  # Its first use imports much.
for line in sys.stdin:
    if (child := os.fork()) == 0:
        steps = int(line)
        stop = f"{sys.argv[1]}/{os.getpid()}"
        print(json.dumps(train(lambda done: done == steps if steps else os.path.exists(stop))), flush=True)  # noqa: B023
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
