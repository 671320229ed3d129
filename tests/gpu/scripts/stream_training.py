"""Deterministic training whose batches are made on a side stream. Prints its losses.

Each batch is dropped while the main stream has yet to read it, and the side stream at once asks
for the same size again. So an allocator that ignores `record_stream` changes the losses.

With no argument it runs until it is sent a line, and with one it runs that many steps.
"""

import itertools
import json
import os
import select
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
main, side = torch.cuda.current_stream(), torch.cuda.Stream()


def next_batch(rows):
    with torch.cuda.stream(side):
        made = torch.randn(rows, 512, device="cuda")
    main.wait_stream(side)
    made.record_stream(main)
    torch.cuda._sleep(4_000_000)
    batch = made.clone()
    del made
    with torch.cuda.stream(side):
        torch.full((rows, 512), 1e6, device="cuda")
    return batch


losses = []
print("{}", flush=True)
for step in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    if not sys.argv[1:] and select.select([sys.stdin], [], [], 0)[0]:
        break
    batch = next_batch(2048 + 512 * (step % 9))
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item().hex())
print(json.dumps({"losses": losses, "backend": torch.cuda.get_allocator_backend()}), flush=True)
