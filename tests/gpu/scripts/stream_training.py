"""Deterministic training whose batches are made on a side stream. Prints its losses.

Each batch is dropped while the main stream has yet to read it, and the side stream at once asks
for the same size again. So an allocator that ignores `record_stream` changes the losses.
"""

import json

import deterministic
import torch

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
for step in deterministic.steps():
    batch = next_batch(deterministic.rows(step))
    loss = deterministic.train(batch)
    losses.append(loss.item().hex())
print(json.dumps({"losses": losses, "backend": torch.cuda.get_allocator_backend()}), flush=True)
