"""How long `holders` takes and how long it stalls a job. Needs a GPU and PyTorch: python3 benches/holders.py"""

from __future__ import annotations

import itertools
import pathlib
import statistics
import sys
import time

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "tests" / "gpu"))
from harness import PUPPET, SCRIPTS, Job, document

REQUESTS, QUIET_SECONDS, WARM_UP_STEPS = 5, 3, 5
STALL_METER = """
import gc, threading, time, torch
kept = torch.ones(1 << 20, device="cuda")
class Record:
    def __init__(self, number): self.number = number
records, table = [Record(n) for n in range(2_500_000)], {n: [n] for n in range(2_500_000)}
gc.collect()
longest = 0.0
def work():
    global longest
    while True:
        started = time.perf_counter()
        [{"step": n} for n in range(100)], kept.add_(1)
        longest = max(longest, time.perf_counter() - started)
kept.add_(1)
threading.Thread(target=work, daemon=True).start()
"""


def timed(job: Job) -> float:
    started = time.perf_counter()
    report = document("holders", job.pid)
    assert report["partial"] is None, report
    return time.perf_counter() - started


def training(kind: str) -> str:
    """The work lost is what the steps took beyond their mean in the quiet time before the first request."""
    job = Job.python(SCRIPTS / "healthy.py", kind)
    job.read()
    time.sleep(QUIET_SECONDS)
    times = [timed(job) for _ in range(REQUESTS)]
    steps = job.step()[WARM_UP_STEPS:]
    job.end()
    quiet = [step for step, ends in zip(steps, itertools.accumulate(steps)) if ends < QUIET_SECONDS - 1]
    lost = (sum(steps) - len(steps) * statistics.mean(quiet)) / REQUESTS
    return f"{kind}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s; {lost:.2f} s of work lost to each"


def crowded() -> str:
    job = Job.python(PUPPET)
    job(STALL_METER)
    said = f"5 million objects: {timed(job):.1f} s, longest stall {job('longest') * 1000:.0f} ms"
    job.end()
    return said


def main() -> None:
    for kind in sys.argv[1:] or ("resnet", "compiled", "crowded"):
        print(crowded() if kind == "crowded" else training(kind), flush=True)


if __name__ == "__main__":
    main()
