"""A rank for torchrun, which joins the others, starts a DataLoader and then idles.

Its arguments are the backend, and a shell command that rank 0 runs. With one, the ranks end when the
file `finish` appears.
"""

import os
import sys
import time

import torch
from worker import idle, report, take_gpu

backend, *command = sys.argv[1:]
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
os.environ["NCCL_HOSTID"] = os.environ["RANK"]
take_gpu()
torch.distributed.init_process_group(backend)
torch.distributed.all_reduce(torch.ones(1, device="cuda" if backend == "nccl" else "cpu"))
if command and torch.distributed.get_rank() == 0:
    os.system(command[0])
loader = torch.utils.data.DataLoader(torch.zeros(8, 1), num_workers=1, multiprocessing_context="fork")
next(batches := iter(loader))
report()
while command and not os.path.exists("finish"):
    time.sleep(0.05)
torch.distributed.destroy_process_group() if command else idle()
