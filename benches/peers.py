"""Measures vramscope beside nvidia-smi, nvtop and nvitop, with eight PyTorch jobs. Needs a GPU and tmux.

Usage: python benches/peers.py [path/to/vramscope]
"""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).resolve().parents[1]
VRAMSCOPE = os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else ROOT / "target" / "release" / "vramscope")
QUERY = ["--query-gpu=memory.used", "--format=csv"]
RACE_S = 4
# Past the first samples, after which vramscope gives back the pages that only its start needed.
SETTLE_S = 6
WATCH_S = 20

# It ends when its input closes, so it cannot outlive the benchmark.
JOB = """
import select, sys, torch
weights = torch.randn(4096, 4096, device="cuda")
torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
(weights @ weights).sum().item()
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0 if sys.argv[1] == "busy" else None)[0]:
    (weights @ weights).sum().item()
"""


def start_jobs(stack: contextlib.ExitStack) -> list[int]:
    jobs = []
    for number in range(8):
        prefix = [VRAMSCOPE, "run", "--"] if number % 2 else []
        command = [*prefix, sys.executable, "-c", JOB, "busy" if number < 2 else "idle"]
        jobs.append(
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        )
    for job in jobs:
        assert job.stdout and job.stdout.readline() == b"ready\n", "a job failed to start"
    return [job.pid for job in jobs]


def present(commands: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: [path, *words[1:]] for name, words in commands.items() if (path := shutil.which(words[0]))}


def race(commands: dict[str, list[str]]) -> dict[str, float]:
    """Median milliseconds. The commands take turns, so that a change in load falls on all."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    order, deadline = list(commands), time.monotonic() + RACE_S
    while order and time.monotonic() < deadline:
        for name in order:
            started = time.perf_counter()
            done = subprocess.run(commands[name], stdin=subprocess.DEVNULL, capture_output=True)
            times[name].append((time.perf_counter() - started) * 1000)
            if done.returncode:
                print(f"{name} failed: {(done.stderr or done.stdout)[-300:]!r}", file=sys.stderr)
                del times[name]
        order = [name for name in order[1:] + order[:1] if name in times]
    return {name: statistics.median(each) for name, each in times.items()}


def cpu_ns(pid: int) -> int:
    """The scheduler's count for all threads. It forgets those that have ended, and the process's clock does not."""
    paths = pathlib.Path(f"/proc/{pid}/task").glob("*/schedstat")
    living = 0
    for path in paths:
        with contextlib.suppress(OSError):
            living += int(path.read_text().split()[0])
    # The id that clock_getcpuclockid(3) gives. Some sandboxes have only one of the two sources.
    with contextlib.suppress(OSError):
        return max(living, time.clock_gettime_ns(~pid << 3 | 2))
    return living


def resident_mib(pid: int) -> float:
    return int(pathlib.Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def watch(commands: dict[str, list[str]], job: int) -> tuple[dict[str, float], dict[str, float]]:
    """Percent of a core and resident MiB, with all the watchers running at once."""
    with tempfile.TemporaryDirectory() as directory:

        def tmux(*words: str) -> str:
            command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{directory}/socket", *words]
            environment = {**os.environ, "LANG": "C.UTF-8", "SHELL": "/bin/sh"}
            return subprocess.check_output(command, env=environment, encoding="utf-8", errors="replace")

        pids = {}
        try:
            for name, words in commands.items():
                session = [
                    "new-session",
                    "-d",
                    "-s",
                    name,
                    "-x",
                    "160",
                    "-y",
                    "50",
                    "-P",
                    "-F",
                    "#{pane_pid}",
                ]
                keep = [";", "set-option", "-g", "remain-on-exit", "on"]
                pids[name] = int(tmux(*session, "exec " + shlex.join(words), *keep))
            time.sleep(SETTLE_S)
            for name in commands:
                screen = tmux("capture-pane", "-p", "-t", f"{name}:")
                if str(job) not in screen:
                    print(f"{name} does not show job {job}:\n{screen.rstrip()}", file=sys.stderr)
            started, before = time.monotonic_ns(), {name: cpu_ns(pid) for name, pid in pids.items()}
            time.sleep(WATCH_S)
            elapsed = time.monotonic_ns() - started
            pids = {name: pid for name, pid in pids.items() if os.path.exists(f"/proc/{pid}/exe")}
            shares = {name: 100 * (cpu_ns(pid) - before[name]) / elapsed for name, pid in pids.items()}
            return shares, {name: resident_mib(pid) for name, pid in pids.items()}
        finally:
            tmux("kill-server")


def report(what: str, unit: str, figures: dict[str, float], targets: dict[str, float | None]) -> None:
    """A row for each peer. A target is the most that our figure may be, as a multiple of the peer's."""
    for peer, target in targets.items():
        ours, theirs = figures.get("vramscope"), figures.get(peer)
        cells = [what, peer, *("-" if each is None else f"{each:.2f} {unit}" for each in (ours, theirs))]
        if ours is None or not theirs:
            cells += ["-", "not measured"]
        else:
            ratio = ours / theirs
            cells += [f"{ratio:.2f}", f"{target}: {'met' if ratio <= target else 'missed'}" if target else ""]
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    missing = [name for name in ("nvidia-smi", "nvtop", "nvitop") if not shutil.which(name)]
    with contextlib.ExitStack() as stack:
        jobs = start_jobs(stack)
        look = json.loads(subprocess.check_output([VRAMSCOPE, "--json"]))
        sources = [str(entry["source"]) for entry in look["processes"] if entry["pid"] in jobs]
        print(
            f"{look['gpus'][0]['name']}, driver {look['driver']}. Splits from: {', '.join(sorted(sources))}."
        )
        print(f"Missing peers: {', '.join(missing) or 'none'}.\n")
        print("| Measure | Peer | vramscope | The peer | Ratio | Target |\n" + "|---" * 6 + "|")

        queries = {"vramscope": [VRAMSCOPE, *QUERY], "nvidia-smi": ["nvidia-smi", *QUERY]}
        report(f"`{QUERY[0]}`", "ms", race(present(queries)), {"nvidia-smi": 1})
        logs = {"vramscope": [VRAMSCOPE, "-q", "-x"], "nvidia-smi": ["nvidia-smi", "-q", "-x"]}
        report("`-q -x`", "ms", race(present(logs)), {"nvidia-smi": 0.8})
        tables = {
            "vramscope": [VRAMSCOPE, "--once"],
            "nvidia-smi": ["nvidia-smi"],
            "nvitop": ["nvitop", "-1"],
        }
        report("One table", "ms", race(present(tables)), {"nvidia-smi": 0.85, "nvitop": 0.1})
        watchers = {
            "vramscope": [VRAMSCOPE, "--interval", "1"],
            "nvtop": ["nvtop", "--delay", "10"],
            "nvitop": ["nvitop", "--monitor", "--interval", "1"],
        }
        shares, sizes = watch(present(watchers), jobs[0])
        report("CPU at 1 Hz", "%", shares, {"nvtop": 0.41, "nvitop": None})
        report("Resident memory", "MiB", sizes, {"nvtop": 1.08, "nvitop": None})


if __name__ == "__main__":
    main()
