"""nvidia-smi shows 9 GiB, but the tensors are 11 MiB."""

import sys

import torch

kept = torch.zeros(11 << 20, dtype=torch.uint8, device="cuda")
torch.zeros(8600 << 20, dtype=torch.uint8, device="cuda")
print("{}", flush=True)
sys.stdin.read()
