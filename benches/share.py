"""Measures `--share`: how long making room takes, what it costs while nothing fails, and two jobs' throughput.

Needs an idle GPU and PyTorch. Each job's step needs three quarters of the card.
"""

from __future__ import annotations

import contextlib
import pathlib
import statistics
import sys
import time
from typing import Iterator

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "tests" / "gpu"))
from harness import SCRIPTS, VRAMSCOPE, Job

TURNS, STEPS_IN_A_TURN = 6, 20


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


def main() -> None:
    with jobs(*[(["--share"], ["0.75"])] * 2) as pair:
        waits = sorted(step(job) * 1e3 for _ in range(30) for job in pair)
        print(
            f"A request for which room is made: {statistics.median(waits):.0f} ms, and {waits[-1]:.0f} ms at worst"
        )
        sharing = steps_a_second(pair)
    with jobs(*[([], ["0.75", "--empty"])] * 2) as pair:
        emptying = steps_a_second(pair)
    print(
        f"In turns of {STEPS_IN_A_TURN} steps: {sharing:.0f} steps a second, and {emptying:.0f} if each empties its cache"
    )
    with jobs((["--share"], ["0.3"]), ([], ["0.3"])) as pair:
        times = [[timed_step(job) * 1e6 for job in pair] for _ in range(2000)]
        ours, plain = map(statistics.median, zip(*times))
    print(f"A step while nothing fails: {ours:.0f} µs, and {plain:.0f} µs without the flag")


if __name__ == "__main__":
    main()
