"""For each line of input, needs a share of the card for a moment, and prints a checksum of what it computed there."""

import sys
import time

import torch

share, empties = float(sys.argv[1]), "--empty" in sys.argv
count = int(torch.cuda.mem_get_info()[1] * share) // 4
torch.manual_seed(0)
state = torch.randn(4096, device="cuda")
for line in sys.stdin:
    started = time.perf_counter()
    work = torch.empty(count, device="cuda")
    allocated = time.perf_counter()
    spread = work[:: count // 4096][:4096].copy_(state)
    state = (spread * 1.1 + spread.roll(1)).sin()
    checksum = state.double().sum().item()
    time.sleep(float(line))
    del work, spread
    if empties:
        torch.cuda.empty_cache()
    print([checksum, allocated - started], flush=True)
