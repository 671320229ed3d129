"""Measures `--share`: how long making room takes, what it costs while nothing fails, and two jobs' throughput.

Needs an idle GPU and PyTorch. Two jobs' steps each need three quarters of the room that they have.
"""

from __future__ import annotations

import contextlib
import pathlib
import statistics
import sys
import time
from typing import Iterator

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "tests" / "gpu"))
from harness import PRELUDE, PUPPET, SCRIPTS, VRAMSCOPE, Job

TURNS, STEPS_IN_A_TURN = 2, 10


@contextlib.contextmanager
def jobs(*each: tuple[list[str], list[str]]) -> Iterator[list[Job]]:
    script = [sys.executable, str(SCRIPTS / "bursting.py")]
    started = [Job([VRAMSCOPE, "run", *flags, "--", *script, *arguments], {}) for flags, arguments in each]
    try:
        for job in started:
            step(job)
        yield started
    finally:
        for job in started:
            job.end()


def step(job: Job) -> float:
    """The seconds that its allocation took."""
    job.tell("0")
    return float(job.read()[1])


def timed_step(job: Job) -> float:
    started = time.perf_counter()
    step(job)
    return time.perf_counter() - started


def steps_a_second(pair: list[Job]) -> float:
    times = [timed_step(job) for _ in range(TURNS) for job in pair for _ in range(STEPS_IN_A_TURN)]
    return len(times) / sum(times)


def trade(share: float, gib: float) -> None:
    with jobs(*[(["--share"], [str(share)])] * 2) as pair:
        waits = sorted(step(job) * 1e3 for _ in range(10) for job in pair)
        sharing = steps_a_second(pair)
    with jobs(*[([], [str(share), "--empty"])] * 2) as pair:
        emptying = steps_a_second(pair)
    cells = f"{statistics.median(waits):.0f} ms, {waits[-1]:.0f} ms | {1e3 / emptying:.0f} ms"
    print(f"| {gib:.0f} GiB | {cells} | {sharing:.0f} | {emptying:.0f} |", flush=True)


def main() -> None:
    print("| Lent | Making room (median, worst) | A step that empties | Steps a second | If each empties |")
    print("|---" * 5 + "|")
    ballast = Job.python(PUPPET)
    try:
        ballast(PRELUDE)
        total = ballast("torch.cuda.mem_get_info()[1]") / 2**30
        for gib in (0.75 * total, 8):
            ballast(f"kept = None; kept = block(int({max(total - 3 - gib / 0.75, 0)} * 1024) * MIB)")
            trade(gib / total, gib)
    finally:
        ballast.end()
    with jobs((["--share"], ["0.3"]), ([], ["0.3"])) as pair:
        times = [[timed_step(job) * 1e6 for job in pair] for _ in range(2000)]
        ours, plain = map(statistics.median, zip(*times))
    print(f"A step while nothing fails: {ours:.0f} µs, and {plain:.0f} µs without the flag")


if __name__ == "__main__":
    main()
