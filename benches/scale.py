"""Measures a sample on a very large host, and a key press with the driver hung. Needs no GPU.

It runs in PID and mount namespaces of its own, over the stand-in driver, and fails on a missed target.

Usage: python benches/scale.py [path/to/vramscope]
"""

from __future__ import annotations

import fcntl
import json
import os
import pathlib
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time

ROOT = pathlib.Path(__file__).resolve().parents[1]
VRAMSCOPE = os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else ROOT / "target" / "release" / "vramscope")
SIZES = [(4, 250, 2_500), (8, 500, 5_000), (16, 1_000, 10_000)]
SAMPLES = 30
PRESSES = 40
# A steady sample, a first one, and one that searches the host.
SAMPLE_LIMITS_MS = (100, 100, 200)
KEY_LIMIT_MS = 16

# Replaces /dev with one that has GPUs' device files and none of the machine's own.
ENTER = """set -e
cd "$STANDIN_DIR"; mkdir dev; mount -t tmpfs dev dev; cd dev
: >null; mount --bind /dev/null null
for minor in $(seq 0 15); do : >nvidia$minor; done
mkdir pts; mount -t devpts -o newinstance,ptmxmode=666 devpts pts; ln -s pts/ptmx ptmx
mount --rbind . /dev; cd "$STANDIN_DIR"; exec "$@"
"""


def enter() -> int:
    """Runs the main script again as PID 1, so that every process it starts ends with it."""
    with tempfile.TemporaryDirectory() as directory:
        library, source = f"{directory}/libnvidia-ml.so.1", ROOT / "tests" / "standins" / "nvml.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-O2", "-pthread", "-o", library, source], check=True)
        unshare = ["unshare", *(["--user", "--map-root-user"] if os.geteuid() else [])]
        unshare += ["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", ENTER, "sh"]
        environment = {**os.environ, "STANDIN_DIR": directory, "LD_LIBRARY_PATH": directory}
        script = [sys.executable, os.path.abspath(sys.argv[0]), VRAMSCOPE]
        return subprocess.run(unshare + script, env=environment).returncode


def spawn(minor: int | None = None) -> int:
    device = [(os.POSIX_SPAWN_OPEN, 3, f"/dev/nvidia{minor}", os.O_RDONLY, 0)]
    return os.posix_spawn("/bin/sleep", ["sleep", "3600"], {}, file_actions=[] if minor is None else device)


def describe(gpus: int, jobs: list[tuple[int, int]], *more: str, extra: int = 0) -> None:
    lines = [f"gpu uuid=GPU-{index} utilization=50 extra={extra}" for index in range(gpus)]
    lines += [f"process gpu={gpu} pid={pid} used={600 << 20} sm=1" for gpu, pid in jobs]
    pathlib.Path("draft").write_text("\n".join([*lines, *more, ""]))
    os.rename("draft", "scenario")


def cpu_ms(pid: int) -> tuple[float, float]:
    """CPU time of the whole process, and of the threads that call the stand-in."""
    spent = [
        ((task / "comm").read_text(), int((task / "schedstat").read_text().split()[0]) / 1e6)
        for task in pathlib.Path(f"/proc/{pid}/task").iterdir()
    ]
    # The process's own clock, which also counts the threads that have ended.
    return time.clock_gettime(~pid << 3 | 2) * 1000, sum(ms for name, ms in spent if name.startswith("nvml"))


def steady_ms(jobs: int) -> tuple[float, float, float]:
    """A sample, with its findings and JSON: the median time, the CPU time, and the stand-in's part of that."""
    with subprocess.Popen([VRAMSCOPE, "--json", "--interval", "0.001"], stdout=subprocess.PIPE) as monitor:
        assert monitor.stdout
        assert (
            sum(bool(entry["alive"]) for entry in json.loads(monitor.stdout.readline())["processes"]) == jobs
        )
        monitor.stdout.readline()
        before, times = cpu_ms(monitor.pid), [time.perf_counter()]
        for _ in range(SAMPLES):
            monitor.stdout.readline()
            times.append(time.perf_counter())
        total, driver = ((late - early) / SAMPLES for early, late in zip(before, cpu_ms(monitor.pid)))
    return statistics.median(late - early for early, late in zip(times, times[1:])) * 1000, total, driver


def once_ms() -> float:
    times = []
    for _ in range(9):
        started = time.perf_counter()
        subprocess.run([VRAMSCOPE, "--once"], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def read_until(terminal: int, words: bytes) -> None:
    seen, deadline = b"", time.monotonic() + 30
    while words not in seen:
        assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], f"no {words!r}"
        seen += os.read(terminal, 1 << 16)


def key_ms(gpus: int, jobs: list[tuple[int, int]]) -> list[float]:
    """From a key to the frame that it causes, as help opens and closes over the table."""
    describe(gpus, jobs)
    terminal, device = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    environment = {**os.environ, "TERM": "xterm-256color", "LANG": "C.UTF-8"}
    screen = subprocess.Popen(["setsid", "--ctty", VRAMSCOPE], stdin=device, stdout=device, env=environment)
    read_until(terminal, b"600M")
    describe(gpus, jobs, "fault call=* result=hang")
    read_until(terminal, b"answered")
    times = []
    for key in b"? " * (PRESSES // 2):
        while select.select([terminal], [], [], 0.03)[0]:
            os.read(terminal, 1 << 16)
        started = time.perf_counter()
        os.write(terminal, bytes([key]))
        # Every frame ends by hiding the cursor.
        read_until(terminal, b"\x1b[?25l")
        times.append((time.perf_counter() - started) * 1000)
    screen.kill()
    screen.wait()
    return times


def measure() -> bool:
    jobs: list[tuple[int, int]] = []
    others = 0
    print("| GPUs | GPU processes | Host processes | Sample | Its CPU | Of which the stand-in ", end="")
    print("| `--once` | `--once`, searching the host |\n" + "|---" * 8 + "|")
    for gpus, gpu_processes, host_processes in SIZES:
        fresh = range(len({gpu for gpu, _ in jobs}), gpus)
        places = [fresh[number % len(fresh)] for number in range(gpu_processes - len(jobs))]
        jobs += [(gpu, spawn(gpu)) for gpu in places]
        others += len([spawn() for _ in range(host_processes - len(jobs) - others)])
        describe(gpus, jobs)
        figures = [*steady_ms(len(jobs)), once_ms()]
        describe(gpus, jobs, extra=1 << 30)
        figures.append(once_ms())
        cells = " | ".join(f"{ms:.1f} ms" for ms in figures)
        print(f"| {gpus} | {gpu_processes:,} | {host_processes:,} | {cells} |", flush=True)
    print()
    for count in (8, len(jobs)):
        times = key_ms(gpus, jobs[:count])
        key = statistics.median(times)
        print(
            f"Key press to frame, driver hung, {count:,} jobs: median {key:.1f} ms, worst {max(times):.1f} ms"
        )
    samples = (figures[0], *figures[-2:])
    return all(ms < limit for ms, limit in zip(samples, SAMPLE_LIMITS_MS)) and key < KEY_LIMIT_MS


if __name__ == "__main__":
    sys.exit(not measure() if os.getpid() == 1 and "STANDIN_DIR" in os.environ else enter())
