"""Training that gives the same losses on every run, for the scripts that compare them."""

import itertools
import os
import select
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def steps():
    """Announces the start. Then gives as many steps as the script's argument, or else goes on until a line comes."""
    print("{}", flush=True)
    if sys.argv[1:]:
        return range(int(sys.argv[1]))
    return _until_told()


def _until_told():
    """A line that is a number asks for at least that many steps."""
    for step in itertools.count():
        if select.select([sys.stdin], [], [], 0)[0]:
            yield from range(step, int(sys.stdin.readline().strip() or 0))
            return
        yield step


def rows(step):
    """Batches vary in size, so that the job keeps making cache."""
    return 2048 + 512 * (step % 9)


def train(batch):
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
