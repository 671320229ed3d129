"""A job with a metrics server, and two DataLoader workers that wait on slow storage."""

import http.server
import threading

import torch
from worker import idle, report, take_gpu


class SlowStorage(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index >= 2:
            report()
            idle()
        return torch.zeros(4)


take_gpu()
metrics = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
threading.Thread(target=metrics.serve_forever).start()
batches = iter(torch.utils.data.DataLoader(SlowStorage(), num_workers=2, multiprocessing_context="fork"))
next(batches), next(batches)
report("parent")
idle()
