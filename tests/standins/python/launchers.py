"""Ways in which jobs start other processes and talk to them, for the tests of orphans."""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys

from antics import MIB, _idle, forks, rename
from torch import Tensor

_PR_SET_CHILD_SUBREAPER = 36
_kept = []


def keep(thing):
    _kept.append(thing)
    return thing


def take(size=8 * MIB, device=0):
    keep(Tensor(size, device))


def listen(address=("127.0.0.1", 0), kind=socket.SOCK_STREAM):
    listener = keep(socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET, kind))
    listener.bind(address)
    if kind == socket.SOCK_STREAM:
        listener.listen()
    return listener


def connect(address):
    client = keep(socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET))
    client.connect(address if isinstance(address, str) else tuple(address))
    return client


def open_fifo(path):
    os.mkfifo(path)
    os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def become_subreaper():
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def retitle(title):
    """Overwrites the arguments and the environment, as setproctitle does."""
    os.environ.update(os.environ.copy())  # The C library then keeps its variables elsewhere.
    with open("/proc/self/stat") as stat:
        start, _, _, end = map(int, stat.read().rpartition(")")[2].split()[48 - 3 : 52 - 3])
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    rename(title)


def _work(ready, prepare, arguments):
    if prepare:
        prepare(*arguments)
    take()
    ready.set()
    _idle()


def start(method, prepare=None, *arguments):
    """Starts a child of `multiprocessing` that calls `prepare`, takes a GPU and idles."""
    context = multiprocessing.get_context(method)
    ready = context.Event()
    child = context.Process(target=_work, args=(ready, prepare, arguments))
    child.start()
    ready.wait()
    return child.pid


def command(code="", device=0):
    """A Python that runs `code`, takes a GPU, prints its PID and idles."""
    script = (
        f"from launchers import *; from antics import *; {code or 'pass'}; hold(8 * MIB, device={device})"
    )
    return [sys.executable, "-c", script]


def launch(ranks, new_sessions=False, told=("RANK", "MASTER_PORT"), code="pass", **variables):
    """Hosts a store, and starts ranks that join it, each on the GPU of its number."""
    store, pids = listen(), []
    for rank in ranks:
        known = {"RANK": rank, "MASTER_PORT": str(store.getsockname()[1])}
        variables.update((name, known[name]) for name in told)
        child = subprocess.Popen(
            command(f"{code}; connect({store.getsockname()})", "int(sys.stdin.readline())"),
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=new_sessions,
        )
        child.stdin.write(rank.encode())
        child.stdin.close()
        keep(store.accept()[0])
        pids.append(int(child.stdout.readline()))
    return pids


def in_background(wrapper, code="", **options):
    """Starts a GPU process through a shell that exits at once."""
    shell = subprocess.Popen(
        ["sh", "-c", f'{wrapper} "$@" 2>/dev/null &', "sh", *command(code)], stdout=subprocess.PIPE, **options
    )
    shell.wait()
    with shell.stdout:
        return int(shell.stdout.readline())


def leave_server():
    """Starts a program that inherits every descriptor that it can, as under `os.system`."""
    with open("server", "w") as file:
        file.write(str(in_background("nohup", close_fds=False)))


def dead_trial(workers, through_multiprocessing):
    """Forks a trial that takes 4 GiB, forks workers and dies. Returns the workers."""

    def trial():
        take(4096 * MIB)
        with open("workers", "w") as file:
            print(*forks(workers, work=ctypes.CDLL(None).pause), file=file)
        os._exit(0)

    if through_multiprocessing:
        child = keep(multiprocessing.get_context("fork").Process(target=trial))
        child.start()
        child.join()
    else:
        os.waitpid(os.fork() or trial(), 0)
    with open("workers") as file:
        return [int(pid) for pid in file.read().split()]


def fork_instance(title, instance_method, engine_method, new_group=False):
    """Forks an instance, which forks an engine that takes a GPU. Returns their PIDs.

    Each is forked by "multiprocessing" or by "os".
    """

    def fork(method, work):
        if method == "os":
            return os.fork() or work()
        child = keep(multiprocessing.get_context("fork").Process(target=work))
        child.start()
        return child.pid

    def engine():
        retitle(title)
        take()
        os.write(tell, b"%d" % os.getpid())
        os.close(ready)
        os.close(tell)
        _idle()

    def instance():
        if new_group:
            os.setpgrp()
        fork(engine_method, engine)
        _idle()

    ready, tell = os.pipe()
    pid = fork(instance_method, instance)
    engine_pid = int(os.read(ready, 16))
    os.close(ready)
    os.close(tell)
    return pid, engine_pid
