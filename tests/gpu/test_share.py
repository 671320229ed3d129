"""Jobs that lend each other cache. Each of these fills the card."""

import json
import sys
import time

import pytest
from harness import (
    EXPANDABLE,
    PRELUDE,
    PUPPET,
    SCRIPTS,
    VRAMSCOPE,
    Job,
    card,
    document,
    entry,
    native_program,
    smi_used,
    vramscope,
    wait_for,
)

PLAIN = ((), None)
pytestmark = pytest.mark.takes_turns
SHARE = "total = torch.cuda.mem_get_info()[1]\ndef share(part): return block(total * part)"


@pytest.fixture(autouse=True)
def _has_the_card_alone():
    with card(alone=True):
        yield


@pytest.fixture
def sharing(start):
    def sharing(*flags, environment=None):
        return start(
            Job([VRAMSCOPE, "run", "--share", *flags, "--", sys.executable, str(PUPPET)], environment or {})
        )

    def several(*each):
        jobs = [sharing(*flags, environment=environment) for flags, environment in each]
        for job in jobs:
            job.tell(json.dumps(PRELUDE + SHARE))
        assert all("error" not in job.read() for job in jobs)
        return jobs

    return several


def test_a_trainer_with_a_full_cache_runs_its_evaluation_even_with_no_room_for_a_context(sharing, measured):
    (trainer,) = sharing(PLAIN)
    evaluation = "import torch; print(torch.ones(10 << 30, device='cuda').sum(dtype=torch.float32).item())"
    fill = "weights = share(0.1).fill_(7); block(torch.cuda.mem_get_info()[0] - 100 * MIB); import subprocess, sys\n"
    assert (
        float(trainer(fill + f"subprocess.check_output([sys.executable, '-c', {evaluation!r}], text=True)"))
        == 10 << 30
    )
    assert trainer("weights[::4096].eq(7).all().item()")


def test_every_allocator_borrows_and_lends(sharing, start, measured):
    asynchronous = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    jobs = sharing(
        PLAIN, ((), EXPANDABLE), ((), asynchronous), (("--allocator",), None), (("--allocator",), None)
    )
    for job in [*jobs, jobs[0]]:
        assert job("share(0.6)[-MIB:].fill_(1).sum().item()") == 1 << 20
    native = start(Job([VRAMSCOPE, "run", "--share", "--", native_program("static")], {}))
    native.tell(f"frame {jobs[0]('total * 6 // 10 // MIB')}")
    assert native.read() == 1
    counts = [entry(job.pid)["sharing"] for job in [*jobs, native]]
    measured(", ".join(f"{each['rooms_made']} in {each['waited_ms']} ms" for each in counts))
    assert all(each["rooms_made"] > 0 and each["rooms_refused"] == 0 for each in counts)


def test_own_cache_goes_first_a_peak_is_waited_for_and_one_of_a_deadlock_gives_way(sharing, measured):
    first, second = sharing(PLAIN, PLAIN)
    first("share(0.3); None")
    second("share(0.4); share(0.45); None")
    assert entry(second.pid)["sharing"]["rooms_made"] == 0 and entry(first.pid)["memory"]["cached"] > 1 << 30

    first("peak = share(0.7)")
    second.tell(json.dumps("share(0.7); None"))
    wait_for(lambda: entry(second.pid)["sharing"]["waiting"])
    first("del peak")
    assert second.read() == {"value": None}

    for job in (first, second):
        job("torch.cuda.empty_cache(); held = share(0.4)")
    for job in (first, second):
        job.tell(
            json.dumps(
                "try: share(0.4); outcome = 'served'\nexcept torch.OutOfMemoryError: del held; outcome = 'gave way'\noutcome"
            )
        )
    assert sorted(job.read()["value"] for job in (first, second)) == ["gave way", "served"]
    reports = [vramscope("oom", job.pid, code=None) for job in (first, second)]
    measured("".join(reports))
    assert "gave way to" in " ".join("".join(reports).split())


def test_what_cannot_fit_and_cudnns_search_do_not_wait(sharing, measured):
    neighbour, job = sharing((("--share-wait", "60"), None), (("--share-wait", "60"), None))
    job("torch.backends.cudnn.benchmark = True; layer = torch.nn.Conv2d(256, 256, 5).cuda()")
    job("x = torch.ones(32, 256, 128, 128, device='cuda')")
    neighbour("peak = block(torch.cuda.mem_get_info()[0] - 3000 * MIB)")
    started = time.monotonic()
    job("try: share(2)\nexcept torch.OutOfMemoryError: pass")
    job("layer(x).sum().backward(); torch.cuda.synchronize()")
    counts = entry(job.pid)["sharing"]
    measured(
        f"{counts['rooms_refused']} refusals took {counts['waited_ms']} ms of {time.monotonic() - started:.1f} s"
    )
    assert counts["rooms_refused"] > 0 and counts["waited_ms"] < 30_000


def test_attach_shares_and_a_report_advises_it(puppet, measured):
    lender, borrower = puppet(attached=False), puppet()
    document("attach", lender("block(1); import os; os.getpid()"), "--yes")
    lender(SHARE + "\nshare(0.7); None")
    borrower(SHARE + "\ntry: share(0.5)\nexcept torch.OutOfMemoryError: pass")
    assert "vramscope run --share" in wait_for(lambda: vramscope("oom", borrower.pid, code=None))
    assert all(
        each["sharing"]
        for each in document("attach", lender.pid, borrower.pid, "--share", "--yes")["results"]
    )
    borrower("kept = share(0.5)")
    assert smi_used()[lender.pid] < 1 << 30


def test_two_jobs_at_150_percent_finish_1000_bursts_that_kill_one_without_the_flag(start, measured):
    def bursts(flags, jobs, count):
        command = [VRAMSCOPE, "run", *flags, "--", sys.executable, str(SCRIPTS / "bursting.py"), "0.75"]
        started, sums = [start(Job(command, {})) for _ in range(jobs)], []
        try:
            for _ in range(count):
                for job in started:
                    job.tell("0")
                sums.append([job.read()[0] for job in started])
            return sums, [entry(job.pid)["sharing"] for job in started]
        finally:
            for job in started:
                job.end()

    alone, _ = bursts([], 1, 500)
    together, counts = bursts(["--share"], 2, 500)
    measured(
        ", ".join(f"room was made {each['rooms_made']} times in {each['waited_ms']} ms" for each in counts)
    )
    assert together == [each * 2 for each in alone]
    with pytest.raises(AssertionError, match="ended with status 1"):
        bursts([], 2, 1)
