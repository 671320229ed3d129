"""Emptying a cache from the agent's thread creates no context and breaks no graph capture."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from world import ATTACH, MIB, ROOT, Job, events, run, run_in_background, wait_for, within

if TYPE_CHECKING:
    # The jobs have these names.
    from antics import ctypes, torch

ON_GPU_1 = "torch.cuda.set_device(1); kept = Tensor(8 * MIB); Tensor(64 * MIB)"
CAPTURE = "graph = torch.cuda.CUDAGraph(); graph.capture_begin()"


def under_edited_agent(file, old, new):
    """A job on GPU 1, under the agent's source with one edit, which shows that a test can fail."""
    copy = Path("vramscope-agent-edited").absolute()
    shutil.copytree(ROOT / "assets/python", copy)
    path = copy / "vramscope" / file
    assert old in path.read_text(), f"{file} no longer has {old!r}"
    path.write_text(path.read_text().replace(old, new))
    return Job.plain(ON_GPU_1, PYTHONPATH=f"{copy}:{os.environ['PYTHONPATH']}")


def events_after_emptying(job):
    assert "returned 64 MiB" in run(f"empty-cache {job.pid} --timeout 60").ok()
    return events(job.pid)


def assert_refused_until_the_capture_ends(job):
    run(f"empty-cache {job.pid} --timeout 3").fails(1, "capturing a CUDA graph")
    job.run("graph.capture_end()")
    assert "free-during-capture" not in events(job.pid)
    assert events_after_emptying(job) == ["context gpu=1"]


@within("two-gpus")
def test_emptying_a_job_on_gpu_1_creates_no_context_on_gpu_0():
    assert events_after_emptying(Job.attached(ON_GPU_1)) == ["context gpu=1"]


@within("two-gpus")
def test_without_its_device_guard_the_agent_would_create_that_context():
    job = under_edited_agent("frameworks/torch/adapter.py", "self._cuda.set_device(ordinal)", "pass")
    assert events_after_emptying(job) == ["context gpu=1", "context gpu=0"]


@within("two-gpus")
def test_nothing_is_freed_during_a_capture():
    assert_refused_until_the_capture_ends(Job.attached(ON_GPU_1, CAPTURE))


@within("two-gpus")
def test_a_request_that_is_taken_late_blames_no_capture_and_no_busy_gpu():
    def late():
        import time

        from vramscope._runtime.work import RefusedError
        from vramscope.frameworks import captures, sharded

        def refusal(work):
            try:
                work()
            except RefusedError as error:
                return str(error)

        def free(left):
            with captures.excluded(time.time() + left, time.sleep):
                pass

        refusals = [
            refusal(lambda: free(0.09)),
            refusal(lambda: free(-1)),
            refusal(lambda: sharded.at_safe_moment(int, [1], time.time() + 0.2, time.sleep)),
        ]

    refusals = Job.plain(ATTACH, ON_GPU_1, late).run("refusals")
    too_late = "too little of the request's time was left; try again, or use a longer --timeout"
    assert refusals[0] in (None, too_late) and refusals[1:] == [too_late] * 2


@within("two-gpus")
def test_without_its_capture_guard_the_agent_would_free_during_one():
    job = under_edited_agent("frameworks/captures.py", "not _in_progress and ", "")
    job.run(CAPTURE)
    run(f"empty-cache {job.pid} --timeout 3")
    job.run("graph.capture_end()")
    assert "free-during-capture" in events(job.pid)


@within("two-gpus")
def test_another_librarys_capture_survives_a_release():
    def capture():
        stream = ctypes.c_void_p()
        torch.cuda._call("cuStreamCreate", ctypes.byref(stream), 1)
        torch.cuda._call("cuStreamBeginCapture_v2", stream, 0)

    job = Job.attached(ON_GPU_1, capture)
    assert "capture-broken" not in events_after_emptying(job)
    job.run("torch.cuda._call('cuStreamEndCapture', stream, ctypes.byref(ctypes.c_void_p()))")


@within("two-gpus")
def test_a_capture_by_the_accelerator_api_is_followed():
    job = Job.attached(ON_GPU_1, "graph = torch.accelerator.Graph(); graph.capture_begin()")
    assert_refused_until_the_capture_ends(job)


@within("two-gpus")
def test_a_capture_that_began_before_attaching_is_followed():
    assert_refused_until_the_capture_ends(Job.plain(ON_GPU_1, CAPTURE, ATTACH))


@within("two-gpus")
def test_a_capture_that_ends_in_two_steps_is_over():
    job = Job.attached(
        ON_GPU_1, CAPTURE, "Tensor(7 * MIB); graph.capture_end_pre(); graph.capture_end_post()"
    )
    request = f"empty-cache {job.pid} --timeout 10"
    assert "returned 64 MiB (predicted 64 MiB)" in run(request).ok()
    job.run("del graph")
    assert "returned 7 MiB (predicted 7 MiB)" in run(request).ok()


@within("two-gpus")
def test_a_request_whose_sender_was_killed_never_runs():
    job = Job.attached("from meddling import *", ON_GPU_1, CAPTURE)
    request = run_in_background(f"empty-cache {job.pid} --timeout 600")
    wait_for(lambda: job.run("agent_is_in('excluded')"))
    request.kill()
    request.wait()
    wait_for(lambda: not job.run("agent_is_in('excluded')"))
    assert job.run("graph.capture_end(); beats(2); torch.cuda._sum(1, 'total_size')") == 72 * MIB
