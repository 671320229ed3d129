"""The demo's job with a large cache: a few big batches, and then nothing."""

import signal
import time

import torch

weights = torch.randn(24_576, 16_384, device="cuda")
for rows in (16_000, 24_000, 32_000, 40_000):
    time.sleep(3)
    (torch.randn(rows, 24_576, device="cuda") @ weights).sum().item()
signal.pause()
