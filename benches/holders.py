"""How long `holders` holds a job, and how much of its memory it takes. Needs a GPU: python3 benches/holders.py"""

from __future__ import annotations

import pathlib
import statistics
import sys
import time
from typing import Any

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1] / "tests" / "gpu"))
from harness import PUPPET, SCRIPTS, Job, document

REQUESTS, WARM_UP_SECONDS = 5, 2
HEAPS = {
    "5 million objects": """
class Record:
    def __init__(self, number): self.number = number
records, table = [Record(n) for n in range(2_500_000)], {n: [n] for n in range(2_500_000)}
""",
    "200,000 tensors": "many = [torch.empty(4, device='cuda') for _ in range(200_000)]",
    "200,000 tensors in records": "many = [{'x': torch.empty(4, device='cuda'), 'n': n} for n in range(200_000)]",
    "2 million tensors": "many = [torch.empty(4, device='cuda') for _ in range(2_000_000)]",
}
STALL_METER = """
kept = torch.ones(1 << 20, device="cuda").add_(1)
gc.collect()
longest = 0.0
def work():
    global longest
    while True:
        started = time.perf_counter()
        [{"step": n} for n in range(100)], kept.add_(1)
        longest = max(longest, time.perf_counter() - started)
threading.Thread(target=work, daemon=True).start()
"""


def resident_mib(job: Job, field: str) -> int:
    status = pathlib.Path(f"/proc/{job.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) >> 10


def asked(job: Job) -> list[dict[str, Any]]:
    return [document("holders", job.pid) for _ in range(REQUESTS)]


def held(reports: list[dict[str, Any]]) -> str:
    times = [report["held_ms"] / 1000 for report in reports]
    named = min(report["named"] / report["live"] for report in reports)
    partial = sum(bool(report["partial"]) for report in reports)
    return f"held {statistics.median(times):.2f} s (longest {max(times):.2f}), {named:.0%} named, {partial} partial"


def training(kind: str) -> str:
    job = Job.python(SCRIPTS / "healthy.py", kind)
    job.read()
    time.sleep(WARM_UP_SECONDS)
    reports = asked(job)
    steps = job.step()[5:]
    job.end()
    return f"{held(reports)}; steps take {statistics.median(steps):.3f} s, the longest {max(steps):.2f} s"


def crowded(heap: str) -> str:
    job = Job.python(PUPPET)
    job(f"import gc, threading, time, torch\n{HEAPS[heap]}\n{STALL_METER}")
    before = resident_mib(job, "VmRSS")
    pathlib.Path(f"/proc/{job.pid}/clear_refs").write_text("5")  # Starts the peak anew.
    said = f"{held(asked(job))}; longest stall {job('longest'):.2f} s"
    taken, kept = (resident_mib(job, field) - before for field in ("VmHWM", "VmRSS"))
    job.end()
    return f"{said}; took {taken} MiB of host memory and kept {kept}"


def main() -> None:
    for kind in sys.argv[1:] or ("resnet", "compiled", *HEAPS):
        print(f"{kind}: {crowded(kind) if kind in HEAPS else training(kind)}", flush=True)


if __name__ == "__main__":
    main()
