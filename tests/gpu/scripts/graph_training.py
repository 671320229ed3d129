"""Deterministic training that keeps making cache and capturing CUDA graphs. Prints its losses."""

import json

import deterministic
import torch

model = deterministic.model
side = torch.cuda.Stream()
probe = torch.randn(256, 512, device="cuda")


def captured_loss():
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.no_grad():
        model(probe)
        side.synchronize()
        graph.capture_begin()
        output = probe
        for _ in range(20):
            output = model(output) + probe
        loss = output.square().mean()
        graph.capture_end()
    graph.replay()
    return loss.item()


losses, captures = [], 0
for step in deterministic.steps():
    batch = torch.randn(deterministic.rows(step), 512, device="cuda")
    loss = deterministic.train(batch)
    losses.append([loss.item().hex()])
    if step % 4 == 0:
        losses[-1].append(captured_loss().hex())
        captures += 1
        # Each deleted graph's pool keeps a range of addresses, and a run that nobody empties would use them all.
        if captures % 100 == 0:
            torch.cuda.empty_cache()
print(json.dumps({"losses": losses, "captures": captures}), flush=True)
