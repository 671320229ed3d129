"""A job with 4 GiB on the GPU and DataLoader workers that wait on slow storage."""

import json
import multiprocessing
import sys
import time

import torch


class SlowStorage(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index >= 2:
            time.sleep(3600)
        return torch.zeros(4)


weights = torch.zeros(4 << 30, dtype=torch.uint8, device="cuda")
batches = iter(torch.utils.data.DataLoader(SlowStorage(), num_workers=2, multiprocessing_context="fork"))
next(batches), next(batches)
print(json.dumps(sorted(child.pid for child in multiprocessing.active_children())), flush=True)
sys.stdin.read()
