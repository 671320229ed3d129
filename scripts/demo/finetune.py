"""The demo's job that is killed, and leaves its DataLoader workers behind."""

import multiprocessing
import signal

import torch


class StuckStorage(torch.utils.data.IterableDataset):
    def __iter__(self) -> None:
        signal.pause()


weights = torch.zeros(7 << 30, dtype=torch.uint8, device="cuda")
batches = iter(torch.utils.data.DataLoader(StuckStorage(), num_workers=4, multiprocessing_context="fork"))
print(*[child.pid for child in multiprocessing.active_children()], flush=True)
signal.pause()
