"""Measures what the native part costs a job: a launch, an allocation, and the start of a program with no CUDA.

Needs a GPU, PyTorch and nvcc. Processes with and without it take turns.
"""

from __future__ import annotations

import pathlib
import statistics
import subprocess
import sys
import time
from typing import Callable

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "tests" / "gpu"))
from harness import PUPPET, VRAMSCOPE, Job, native_program

WITH, WITHOUT = {}, {"VRAMSCOPE_NATIVE": "0"}
PROCESSES = 4
SETUP = """
import ctypes, time, torch, torch.nn as nn
model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(50))).cuda()
x, kept = torch.ones(8, 64, device="cuda"), []
def step():
    started = time.perf_counter()
    with torch.no_grad():
        for _ in range(20): model(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e6
driver = ctypes.CDLL("libcuda.so.1")
def allocate():
    started = time.perf_counter()
    for _ in range(50): driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(2 << 20))
    return (time.perf_counter() - started) * 1e6 / 50
step()
"""


def compare(name: str, measures: list[list[Callable[[], float]]], rounds: int) -> None:
    """`measures` has those with the native part, and those without."""
    times: list[list[float]] = [[], []]
    for number in range(rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            times[side] += (measure() for measure in measures[side])
    ours, plain = map(statistics.median, times)
    print(f"| {name} | {plain:,.1f} µs | {ours - plain:+,.1f} µs ({ours / plain - 1:+.2%}) |", flush=True)


def ask(job: Job, command: str) -> float:
    job.tell(command)
    return float(job.read())


def start(command: list[str], environment: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return (time.perf_counter() - started) * 1e6


def main() -> None:
    print("| | Without | Added |\n|---|---|---|")
    pythons = [[Job.python(PUPPET, environment=side) for _ in range(PROCESSES)] for side in (WITH, WITHOUT)]
    natives = [[Job([VRAMSCOPE, "run", "--", native_program("static")], side)] for side in (WITH, WITHOUT)]
    try:
        for job in (*pythons[0], *pythons[1]):
            job(SETUP)
        compare(
            "A step of 1,000 launches",
            [[lambda job=job: job("step()") for job in side] for side in pythons],
            100,
        )
        compare(
            "An allocation from Python",
            [[lambda job=job: job("allocate()") for job in side] for side in pythons],
            10,
        )
        compare(
            "An allocation from C++",
            [[lambda job=job: ask(job, "time 50") for job in side] for side in natives],
            60,
        )
    finally:
        for job in (job for side in pythons + natives for job in side):
            job.end()
    printed = subprocess.check_output([VRAMSCOPE, "run", "--", "env", "-0"], env={}, text=True)
    variables = dict(each.split("=", 1) for each in printed.split("\0") if each)
    compare(
        "Starting a program with no CUDA",
        [[lambda it=it: start(["/bin/true"], it)] for it in (variables, {})],
        500,
    )
    compare(
        "`run` itself",
        [[lambda it=it: start([*it, "/bin/true"], {})] for it in ([VRAMSCOPE, "run", "--"], [])],
        100,
    )


if __name__ == "__main__":
    main()
