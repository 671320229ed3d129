"""No request changes a job that uses the real PyTorch, with tensors on the CPU."""

import os

import harmless
from world import ROOT, within


@within("two-gpus")
def test_no_request_changes_a_job_that_has_no_byte_to_spare():
    del os.environ["PYTHONPYCACHEPREFIX"]
    count = len(harmless.PLACES)
    path = f"{ROOT}/tests/jobs:{ROOT}/tests/jobs/libraries"
    harmless.try_jobs(range(count, 2 * count), PYTHONPATH=path, OMP_NUM_THREADS="1")
