"""The agent beside real libraries that patch the standard library."""

import subprocess

import pytest
from world import KEPT, MIB, Job, entry_when, entry_with_live, run, within

FREEZE = "import freezegun; freezegun.freeze_time('2001-01-01', auto_tick_seconds=1).start()"
GREEN = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
either_order = pytest.mark.parametrize("order", [1, -1], ids=["before CUDA starts", "after CUDA starts"])


def largest_holder(job):
    entry_with_live(job.pid, 8 * MIB)
    return run(f"holders {job.pid} --json").json()["holders"][0]["paths"]


@either_order
@within("two-gpus")
def test_a_frozen_clock_is_the_jobs_alone(order):
    job = Job.attached(*[FREEZE, KEPT][::order], "before = time.time()")
    assert largest_holder(job) == ["kept"]
    entry_when(job.pid, lambda entry: entry["stale_ms"] is None)
    assert job.run("time.time() - before") == 1.0


@either_order
@pytest.mark.parametrize("library", GREEN)
@within("two-gpus")
def test_a_job_that_blocks_its_green_threads_is_served_and_exits_as_usual(library, order):
    job = Job.attached(*[GREEN[library], KEPT][::order], stderr=subprocess.PIPE, PYTHONWARNINGS="ignore")
    job.run("Tensor(64 * MIB); None")
    assert largest_holder(job) == ["kept"]
    assert "returned 64 MiB" in run(f"empty-cache {job.pid}").ok()
    status, said = job.finish()
    assert status == 0 and "vramscope" not in said
