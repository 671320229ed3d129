"""Measures the agent's cost to a launch-bound training loop that is watched at 1 Hz. Needs a GPU.

Two runs differ by more than the agent costs, so one process alternates windows in which the agent
works with windows in which its thread is parked. The thread's share of CPU time is the steadier
figure: the loop loses little more than the time for which that thread holds Python's lock.
Fails if that share, or the low end of the slowdown's interval, reaches 0.5%.

Usage: python benches/agent_cost.py [path/to/vramscope]
"""

from __future__ import annotations

import json
import os
import pathlib
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, Callable

PAIRS = 14
# One look and four of the agent's own ticks.
WINDOW_SECONDS = 1.0
LIMIT = 0.005
ROOT = pathlib.Path(__file__).resolve().parents[1]
VRAMSCOPE = sys.argv[1] if len(sys.argv) > 1 else str(ROOT / "target" / "release" / "vramscope")


class Switch:
    """Parks the agent's thread where it would next go to sleep."""

    def __init__(self, doorbell_class: Any) -> None:
        self.on, self._thread = threading.Event(), 0
        self.on.set()
        wait = doorbell_class.wait

        def parked_wait(doorbell: object, seconds: float) -> bool:
            self._thread = threading.get_native_id()
            rang: bool = wait(doorbell, seconds)
            if not self.on.is_set():
                collector.wait_in(self.on.wait)
            return rang

        doorbell_class.wait = parked_wait

    def cpu_seconds(self) -> float:
        try:
            return int(pathlib.Path(f"/proc/self/task/{self._thread}/schedstat").read_text().split()[0]) / 1e9
        except FileNotFoundError:
            # Some kernels keep no such file. This is the number of the thread's CPU-time clock.
            return time.clock_gettime(~self._thread << 3 | 6)


def mean_step(step: Callable[[], object], seconds: float) -> float:
    """The mean, because a median would hide the few steps that the agent interrupts."""
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return elapsed / steps


sys.path.insert(0, str(ROOT / "assets" / "python"))
from vramscope import attach, channel  # noqa: E402
from vramscope._runtime import collector  # noqa: E402

switch = Switch(channel.Doorbell)
attach()
step = runpy.run_path(str(ROOT / "tests" / "gpu" / "scripts" / "healthy.py"))["launch_bound"]()
step()

with tempfile.TemporaryFile("w+") as samples:
    monitor = subprocess.Popen([VRAMSCOPE, "--json", "--interval", "1"], stdout=samples)
    try:
        mean_step(step, 2)
        pairs, watched_seconds, cpu_before = [], 0.0, switch.cpu_seconds()
        for turn in range(PAIRS):
            means = {}
            # Each goes first in turn, which cancels a drift.
            for on in (True, False) if turn % 2 else (False, True):
                switch.on.set() if on else switch.on.clear()
                started = time.perf_counter()
                means[on] = mean_step(step, WINDOW_SECONDS)
                watched_seconds += on * (time.perf_counter() - started)
            pairs.append(means)
        share = (switch.cpu_seconds() - cpu_before) / watched_seconds
    finally:
        switch.on.set()
        monitor.terminate()
        monitor.wait()
    samples.seek(0)
    entries = [entry for line in samples if line.endswith("\n") for entry in json.loads(line)["processes"]]

looks = sum(entry["pid"] == os.getpid() and entry["source"] == "agent" for entry in entries)
assert looks >= PAIRS, f"the monitor read the agent only {looks} times"
slowdowns = [means[True] / means[False] - 1 for means in pairs]
slowdown, margin = statistics.mean(slowdowns), 2.16 * statistics.stdev(slowdowns) / PAIRS**0.5
print(f"step: {statistics.mean(means[False] for means in pairs) * 1000:.2f} ms with the agent parked")
print(f"slowdown: {slowdown:+.2%} ± {margin:.2%} (95%, {PAIRS} pairs of windows)")
print(f"the agent's thread: {share:.3%} of a CPU")
sys.exit(share >= LIMIT or slowdown - margin >= LIMIT)
