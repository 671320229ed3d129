"""A top-level loop whose logits take 55% of the card, so that keeping one step's a moment too long kills it.

It prints its peak once it is warm, and its peak, steps, errors and longest step when it is sent a line.
"""

import json
import select
import sys
import time

import torch

records = [{"id": number, "text": str(number)} for number in range(200_000)]
model = torch.nn.Linear(64, 1 << 17, bias=False, device="cuda").requires_grad_(False)
x = torch.ones(int(torch.cuda.mem_get_info()[1] * 0.55) >> 19, 64, device="cuda")
steps = longest = 0
while steps < 3 or not select.select([sys.stdin], [], [], 0)[0]:
    started = time.monotonic()
    outputs = model(x)
    score = outputs[-1, -1].item()
    del outputs
    steps, longest = steps + 1, max(longest, time.monotonic() - started) if steps else 0
    if steps == 3:
        modules = set(sys.modules)
        print(json.dumps(torch.cuda.max_memory_allocated()), flush=True)
assert set(sys.modules) == modules
print(
    json.dumps([torch.cuda.max_memory_allocated(), steps, torch.cuda.memory_stats()["num_ooms"], longest]),
    flush=True,
)
