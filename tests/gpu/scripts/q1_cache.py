"""nvidia-smi shows 9 GiB, but the tensors are 12 MiB."""

import sys

import torch

kept = torch.zeros(12 << 20, dtype=torch.uint8, device="cuda")
torch.zeros(8600 << 20, dtype=torch.uint8, device="cuda")
print("{}", flush=True)
sys.stdin.read()
