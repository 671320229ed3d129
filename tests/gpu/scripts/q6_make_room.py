"""A job makes room for an evaluation subprocess, with the command that it is given."""

import json
import os
import subprocess
import sys

import torch

torch.empty(2048 << 20, dtype=torch.uint8, device="cuda")
before = torch.cuda.memory_reserved()
said = subprocess.run(
    [sys.argv[1], "empty-cache", str(os.getpid())], capture_output=True, text=True, check=True
)
print(json.dumps([before, said.stdout.strip(), torch.cuda.memory_reserved()]), flush=True)
