"""Leftover DataLoader workers are named and ended."""

import pytest
from harness import SCRIPTS, entry, findings, smi_used, wait_for


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "plain"])
def test_q4_leftover_workers_are_one_family_and_k_ends_them(start, request, measured, attached):
    job = start(SCRIPTS / "q4_leftover_workers.py", attached=attached)
    workers = job.read()
    job.adopt(workers)
    used = smi_used()[job.pid]
    assert findings(workers[0]) == []

    job.process.kill()
    job.process.wait()
    (finding,) = wait_for(lambda: findings(workers[0]))
    measured(f'"{finding["evidence"]}"')
    assert (finding["kind"], finding["pids"], finding["bytes"], finding["certain"]) == (
        "orphan",
        workers,
        used,
        True,
    )
    assert (entry(job.pid)["alive"], entry(job.pid)["held_by"]) == (False, workers)

    screen = request.getfixturevalue("screen")
    screen.select(job.pid)
    screen.press("K")
    screen.line_with("End 2 processes?")
    screen.press("y")
    report = screen.line_with("Ended")
    measured(f'K: "{report}"')
    assert report == f"Ended {workers[0]}, {workers[1]}; returned {used / (1 << 30):.1f} GiB."
    assert job.pid not in smi_used()
