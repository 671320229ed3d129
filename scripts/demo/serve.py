"""The demo's job that dies out of memory: its cache of keys and values would fit, but for a neighbour's cache."""

import sys

import torch

sys.stdin.readline()
weights = torch.zeros(2 << 30, dtype=torch.uint8, device="cuda")
cache = torch.zeros(torch.cuda.mem_get_info()[0] + (1 << 30), dtype=torch.uint8, device="cuda")
