"""Our allocator beside PyTorch's, on a real GPU. Prints a Markdown table, and exits 1 if a part fails.

It needs PyTorch, torchvision, transformers and g++. Arguments pick the parts whose names contain them.
"""

from __future__ import annotations

import os
import pathlib
import statistics
import sys
import threading
import traceback
from typing import Any, Callable, Iterator, List, Sequence

HERE = pathlib.Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests" / "gpu"))
from harness import BUILT, EXPANDABLE, ROOT, VRAMSCOPE, Job, mib  # noqa: E402

LIBRARY = BUILT / "libvramscope.so"
WARM_UP_ROUNDS, ROUNDS = 2, 9
# A job that hangs is ended, so that the other parts are still measured.
START_SECONDS, PART_SECONDS = 70, 30

Measure = Callable[..., Sequence[str]]
Start = Callable[[], List[Job]]


def theirs(*arguments: object, environment: dict[str, str] | None = None) -> Job:
    return Job.python(HERE / "allocator_jobs.py", *arguments, attached=False, environment=environment)


def ours(*arguments: object) -> Job:
    job = [sys.executable, str(HERE / "allocator_jobs.py"), *map(str, arguments)]
    return Job([VRAMSCOPE, "run", "--allocator", "--", *job], {"VRAMSCOPE_LIBRARY": str(LIBRARY)})


def step_time(*jobs: Job) -> Sequence[str]:
    rounds = []
    for number in range(WARM_UP_ROUNDS + ROUNDS):
        # Each goes first in turn, so that neither always meets the warmer card.
        order = 1 if number % 2 else -1
        rounds.append([job.step() for job in jobs[::order]][::order])
    seconds = [[each[0] for each in pair] for pair in rounds[WARM_UP_ROUNDS:]]
    cells = [
        f"{statistics.mean(pair[side] for pair in seconds) * 1000:.1f} ms, peak {mib(rounds[-1][side][1])}"
        for side in (0, 1)
    ]
    changes = sorted(mine / peer - 1 for mine, peer in seconds)
    return [*cells, f"{statistics.median(changes):+.1%} (rounds {changes[0]:+.1%} to {changes[-1]:+.1%})"]


def times_as_quick(rounds: Sequence[Sequence[float]]) -> Sequence[str]:
    mine, peer = map(statistics.median, zip(*rounds))
    return f"{mine:.0f} ns", f"{peer:.0f} ns", f"{peer / mine:.1f} times as quick"


def allocate_and_free(job: Job) -> Sequence[str]:
    # Ours moves pages for about ten rounds, until this loop has earned the room that it needs.
    return times_as_quick([job.step() for _ in range(3 * ROUNDS)][-ROUNDS:])


def allocate_and_free_from_rust(rust: Job, pytorch: Job) -> Sequence[str]:
    # A host's cores differ by more than the two do from round to round, so both get the same one.
    core = {max(os.sched_getaffinity(0))}
    for job in (rust, pytorch):
        os.sched_setaffinity(job.pid, core)
    rounds = [(rust.step(), pytorch.step()[1]) for _ in range(WARM_UP_ROUNDS + ROUNDS)][-ROUNDS:]
    return times_as_quick(rounds)


def peak_reserved(*jobs: Job) -> Sequence[str]:
    (mine, requested), (peer, _) = (job.step() for job in jobs)
    cells = [f"{mib(peak)}, {peak / requested:.3f} of requested" for peak in (mine, peer)]
    return [*cells, f"{mine / peer - 1:+.1%}"]


def share_returned(*jobs: Job) -> Sequence[str]:
    mine, peer = (job.step() for job in jobs)
    return f"{mine:.1%}", f"{peer:.1%}", f"{(mine - peer) * 100:+.1f} points"


def parts() -> Iterator[tuple[str, str, Measure, Start]]:
    """Each part's name, its peer, what measures it, and what starts its jobs."""

    def pair(*arguments: object, environment: dict[str, str] | None = None) -> Start:
        return lambda: [ours(*arguments), theirs(*arguments, environment=environment)]

    for path in sorted((ROOT / "tests" / "traces").glob("*.xz")):
        name = f"Peak reserved, {path.name.split('.')[0]}"
        yield name, "expandable segments", peak_reserved, pair("trace", path, environment=EXPANDABLE)
    yield (
        "Share of the cache returned",
        "expandable segments",
        share_returned,
        pair("share", environment=EXPANDABLE),
    )
    yield (
        "Allocate and free, C interface",
        "`raw_alloc`",
        allocate_and_free,
        lambda: [theirs("loop", LIBRARY)],
    )
    yield (
        "Allocate and free, from Rust",
        "`raw_alloc`",
        allocate_and_free_from_rust,
        lambda: [Job([str(BUILT / "examples" / "speed"), "--in-turns"], {}), theirs("loop", LIBRARY)],
    )
    yield "Step time, ResNet-50", "default", step_time, pair("resnet")
    yield "Step time, variable-length GPT-2", "default", step_time, pair("gpt2")


def within(seconds: float, jobs: list[Job], work: Callable[..., Any]) -> Any:
    """The result of `work`, or None if it fails or takes too long."""
    timer = threading.Timer(seconds, lambda: [job.process.kill() for job in jobs])
    timer.start()
    try:
        return work(*jobs)
    except Exception:
        traceback.print_exc()
        return None
    finally:
        timer.cancel()


def main() -> int:
    chosen = [part for part in parts() if any(word in part[0] for word in sys.argv[1:] or [""])]
    # Importing takes longer than measuring, so all jobs start at once, and then all but one part's are idle.
    started = [start() for *_, start in chosen]
    failed = False
    try:
        ready = [within(START_SECONDS, jobs, lambda *jobs: [job.read() for job in jobs]) for jobs in started]
        print("| | Peer | Ours | Peer's | Difference |\n|---|---|---|---|---|", flush=True)
        for (name, peer, measure, _), jobs, is_ready in zip(chosen, started, ready):
            cells = is_ready and within(PART_SECONDS, jobs, measure)
            failed |= not cells
            print(f"| {name} | {peer} | {' | '.join(cells or ['failed', '', ''])} |", flush=True)
            for job in jobs:
                job.end()
    finally:
        for jobs in started:
            for job in jobs:
                job.end()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
