"""A job that has imported next to nothing, and keeps checking that nothing of its own changes.

It prints a line when it is ready, and its complaints once the file `finish` exists.
"""

import builtins
import collections.abc  # noqa: F401 (every real framework imports it)
import ctypes
import os
import sys

import torch

kept = torch.Tensor(100 << 20)
torch.Tensor(300 << 20)
assert ctypes.CDLL("libdriver_threads.so").standinStartThreads() == 0
complaints = set()


class Hook:
    def find_spec(self, name, *_):
        complaints.add(f"its finder was asked for {name}")


def own_import(name, *arguments, original=builtins.__import__, **keywords):
    complaints.add(f"its __import__ was asked for {name} by {sys._getframe(1)}")
    return original(name, *arguments, **keywords)


hook = Hook()
sys.meta_path.insert(0, hook)
builtins.__import__ = own_import
before = list(sys.modules)
print(0, flush=True)
while not os.path.exists("finish"):
    try:
        for _ in sys.modules.values():
            os.path.exists("/")
    except RuntimeError as error:
        complaints.add(str(error))
    if os.path.exists("overflow"):
        try:
            torch.Tensor(200 << 30)
        except RuntimeError:
            os.remove("overflow")
if list(sys.modules) != before:
    complaints.add(f"sys.modules changed: {set(sys.modules) ^ set(before)}")
if sys.meta_path.pop(0) is not hook:
    complaints.add("its finder is no longer first")
print(sorted(complaints), flush=True)
