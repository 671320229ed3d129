"""Times `vramscope attach --yes`, from its start to its figures, on new PyTorch jobs. Fails above 200 ms.

Usage: python benches/attach.py [path/to/vramscope]
"""

import pathlib
import statistics
import subprocess
import sys
import time

JOBS = 4
LIMIT_MS = 200
ROOT = pathlib.Path(__file__).resolve().parents[1]
VRAMSCOPE = sys.argv[1] if len(sys.argv) > 1 else ROOT / "target" / "release" / "vramscope"
JOB = """
import sys, torch
model, batch = torch.nn.Linear(1024, 1024).cuda(), torch.ones(256, 1024, device="cuda")
model(batch).sum().backward()
print(flush=True)
sys.stdin.readline()
print(flush=True)
while sys.argv[1] == "training":
    model(batch).sum().backward()
sys.stdin.readline()
"""


def attach_ms(job: "subprocess.Popen[bytes]") -> float:
    job.stdin.write(b"\n")
    job.stdout.readline()
    started = time.perf_counter()
    said = subprocess.check_output([VRAMSCOPE, "attach", "--yes", str(job.pid)], text=True)
    elapsed = time.perf_counter() - started
    assert "live" in said, said
    job.kill()
    job.wait()
    return elapsed * 1000


pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
jobs = {
    kind: [subprocess.Popen([sys.executable, "-c", JOB, kind], **pipes) for _ in range(JOBS)]
    for kind in ("asleep", "training")
}
everyone = [job for group in jobs.values() for job in group]
try:
    for job in everyone:
        job.stdout.readline()
    times = {kind: [attach_ms(job) for job in group] for kind, group in jobs.items()}
finally:
    for job in everyone:
        job.kill()
for kind, each in times.items():
    print(f"{kind}: median {statistics.median(each):.0f} ms, slowest {max(each):.0f} ms, of {JOBS}")
sys.exit(max(map(statistics.median, times.values())) >= LIMIT_MS)
