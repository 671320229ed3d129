"""Deterministic training that keeps making cache and capturing CUDA graphs. Prints its losses.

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
print("{}", flush=True)
for step in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    if not sys.argv[1:] and select.select([sys.stdin], [], [], 0)[0]:
        break
    batch = torch.randn(2048 + 512 * (step % 9), 512, device="cuda")
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append([loss.item().hex()])
    if step % 4 == 0:
        losses[-1].append(captured_loss().hex())
        captures += 1
print(json.dumps({"losses": losses, "captures": captures}), flush=True)
