"""Things that jobs do, for tests to call. `import *` also brings the modules that they use."""

import ctypes
import mmap
import multiprocessing
import os
import signal  # noqa: F401
import subprocess
import sys
import threading
import time

import torch  # noqa: F401
from torch import Tensor

MIB = 1 << 20
_PR_SET_NAME = 15


def rename(name):
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name)


def _idle():
    while True:
        time.sleep(3600)


def forks(count, name=b"pt_data_worker", prepare=lambda: None, work=_idle):
    """Forks children, and returns their PIDs once they are at work."""
    pids = []
    for _ in range(count):
        ready, tell = os.pipe()
        if os.fork() == 0:
            rename(name)
            prepare()
            os.write(tell, b"%d" % os.getpid())
            work()
        pids.append(int(os.read(ready, 16)))
        os.close(ready)
        os.close(tell)
    return pids


def daemon(prepare=lambda: None):
    """Forks twice, as a daemon does on purpose."""

    def detach():
        os.setsid()
        if os.fork():
            os._exit(0)
        prepare()

    pid = forks(1, b"python", detach)[0]
    os.wait()
    return pid


def hold(size, ready=None, name=None, device=0):
    """Takes GPU memory in a process of its own, and keeps it."""
    if name:
        rename(name)
    _tensor = Tensor(size, device)
    ready.set() if ready else print(os.getpid(), flush=True)
    _idle()


def spawn(size, name=None):
    """Starts a `multiprocessing` child with a context of its own."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    child = context.Process(target=hold, args=(size, ready, name))
    child.start()
    ready.wait()
    return child.pid


def holder(name, *arguments):
    """Starts a Python with a context of its own, and with these words in its command line."""
    code = f"from antics import *; hold(8 * MIB, name={name!r})"
    child = subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE)
    return int(child.stdout.readline())


def end_main_thread():
    """Leaves a zombie whose other thread lives on."""
    threading.Thread(target=_idle).start()
    ctypes.CDLL(None).pthread_exit(None)


def channel():
    """This process's channel, for a test to damage."""
    for name in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{name}"
        if os.path.lexists(path) and "memfd:vramscope " in os.readlink(path):
            return mmap.mmap(int(name), 0)
    raise LookupError("not attached")


def driver_threads():
    """Starts the threads that the real driver has. Returns a function that tells of any damage to them."""
    library = ctypes.CDLL("libdriver_threads.so")
    assert library.standinStartThreads() == 0
    return library.standinThreadDamage
