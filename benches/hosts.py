"""Measures the screen over 64 hosts of eight GPUs at 1 Hz: its CPU, its memory, and a key press. Needs no GPU.

Each host is a real `vramscope stream` behind a stand-in `ssh`, and they all look at the same eight attached
jobs over the stand-in drivers. Only the screen's own process is counted. It runs in PID and mount namespaces
of its own for eight minutes, since the graphs' history fills in five, and fails on a missed target.

Usage: python benches/hosts.py [path/to/vramscope]
"""

from __future__ import annotations

import fcntl
import os
import pathlib
import select
import statistics
import struct
import subprocess
import sys
import termios
import time

from scale import KEY_LIMIT_MS, ROOT, VRAMSCOPE, enter, read_until

HOSTS, GPUS = 64, 8
FULL_S, STEADY_S = 330, 150
PRESSES = 100
CPU_LIMIT_PERCENT = 10
GROWTH_LIMIT_MIB = 2
# Each host gets UUIDs of its own, or they would all count as one machine.
SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
sh -c "$3" | stdbuf -oL sed "s/-4444-/-44${2#gpu}-/g"
"""
JOB = "from antics import *; kept = Tensor(9000 * MIB, {0}); Tensor(3000 * MIB, {0}); print(flush=True); signal.pause()"


def start_hosts() -> None:
    source = ROOT / "tests" / "standins"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-O2", "-pthread", "-o", "libcuda.so.1", source / "cuda.c"], check=True
    )
    pathlib.Path("scenario").write_text(
        "".join(f"gpu uuid=GPU-11111111-2222-3333-4444-{gpu:012}\n" for gpu in range(GPUS))
    )
    pathlib.Path("ssh").write_text(SSH)
    os.chmod("ssh", 0o755)
    os.environ.update(
        PATH=f"{os.getcwd()}:{os.environ['PATH']}", HOME=os.getcwd(), TERM="xterm-256color", LANG="C.UTF-8"
    )
    for gpu in range(GPUS):
        environment = {
            **os.environ,
            "PYTHONPATH": str(source / "python"),
            "SLURM_JOB_ID": "42",
            "RANK": str(gpu),
        }
        command = [VRAMSCOPE, "run", "--", sys.executable, "-B", "-c", JOB.format(gpu)]
        job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        assert job.stdout and job.stdout.readline()


def watch(terminal: int, seconds: float) -> bytes:
    seen, deadline = b"", time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        if select.select([terminal], [], [], left)[0]:
            seen += os.read(terminal, 1 << 16)
    return seen


def usage(pid: int) -> tuple[float, float, int]:
    """CPU seconds, resident MiB, and bytes read."""
    fields = pathlib.Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    read = int(pathlib.Path(f"/proc/{pid}/io").read_text().split()[1])
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20, read


def drawing_ms(pid: int) -> float:
    """The CPU time of the main thread, which takes keys and draws."""
    return int(pathlib.Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e6


def key_ms(terminal: int) -> list[float]:
    """From a key to the frame that it causes, as the table of jobs opens and closes."""
    times = []
    for words in [b"RANKS", b"FINDINGS"] * (PRESSES // 2):
        watch(terminal, 0.07)
        started = time.perf_counter()
        os.write(terminal, b"r")
        read_until(terminal, words)
        times.append((time.perf_counter() - started) * 1000)
    return sorted(times)


def measure() -> bool:
    start_hosts()
    terminal, device = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 72, 160, 0, 0))
    command = ["setsid", "--ctty", VRAMSCOPE, "--hosts", f"gpu[01-{HOSTS}]", "--remote-path", VRAMSCOPE]
    screen = subprocess.Popen(command, stdin=device, stdout=device)
    watch(terminal, FULL_S)
    before = usage(screen.pid)
    watch(terminal, STEADY_S)
    after = usage(screen.pid)
    # Ctrl-L draws the whole frame again. Every host must be on it, with its jobs' split.
    os.write(terminal, b"\x0c")
    frame = watch(terminal, 1)
    assert frame.count(b"0/8") == HOSTS and frame.count(b"23.4G") == HOSTS, frame.decode()
    drawn = drawing_ms(screen.pid)
    times = key_ms(terminal)
    drawn = (drawing_ms(screen.pid) - drawn) / PRESSES
    cpu, key = (after[0] - before[0]) / STEADY_S * 100, statistics.median(times)
    print(
        f"{HOSTS} hosts of {GPUS} GPUs, sending {(after[2] - before[2]) / STEADY_S / 1024:.0f} KiB/s in all"
    )
    print(f"CPU: {cpu:.1f}% of a core")
    print(f"Resident: {before[1]:.1f} MiB after {FULL_S} s, {after[1]:.1f} MiB after {FULL_S + STEADY_S} s")
    print(f"Key press to frame: median {key:.1f} ms, 95th percentile {times[PRESSES * 95 // 100]:.1f} ms")
    print(f"CPU time of the drawing thread: {drawn:.1f} ms for each press")
    print(f"Load average: {os.getloadavg()[1]:.1f} on {len(os.sched_getaffinity(0))} cores")
    return cpu < CPU_LIMIT_PERCENT and after[1] - before[1] < GROWTH_LIMIT_MIB and key < KEY_LIMIT_MS


if __name__ == "__main__":
    sys.exit(not measure() if os.getpid() == 1 and "STANDIN_DIR" in os.environ else enter())
