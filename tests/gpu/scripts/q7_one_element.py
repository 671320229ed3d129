"""A one-element tensor costs hundreds of MiB."""

import sys

import torch

one = torch.ones(1, device="cuda")
print("{}", flush=True)
sys.stdin.read()
