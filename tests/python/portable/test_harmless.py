"""No request changes a job. `libraries/test_harmless_torch.py` does the same on the real PyTorch."""

import os
from pathlib import Path

import harmless
from world import KEPT, MIB, ROOT, Job, run, within


def start(*code, **environment):
    return Job.attached("from models import *", *code, PYTHON_GIL="1", **environment)


@within("two-gpus")
def test_no_request_changes_a_job_that_has_no_byte_to_spare():
    path = f"{os.environ['PYTHONPATH']}:{ROOT}/tests/jobs"
    harmless.try_jobs(range(len(harmless.PLACES)), PYTHONPATH=path)


@within("two-gpus")
def test_a_look_leaves_no_reference_and_no_garbage_behind():
    def program():
        import gc

        from antics import Tensor, sys
        from models import Box, Net, three_lists

        gc.disable()
        nets, optimizers, _ = three_lists()
        records = [Box(x=Tensor(512)) for _ in range(20)]
        cycle = [Tensor(1 << 20)]
        cycle.append(cycle)
        del cycle
        watched = [Box, Net, nets, nets[0], optimizers, records, records[0], records[0].x, globals()]

        def counts():
            # A free-threaded Python keeps no exact count for a class or a module's globals.
            return [sys.getrefcount(each) for each in watched if sys.getrefcount(each) < 1 << 50]

    job = start(program)
    before = job.run("counts()")
    for command in harmless.COMMANDS:
        run(command.format(job.pid)).ok()
        assert (command, job.run("counts()")) == (command, before)


@within("two-gpus")
def test_a_thread_that_wakes_runs_nothing_until_the_look_is_over():
    def program():
        from antics import Tensor, sys, time

        kept, chain, seen = Tensor(512), None, set()
        for _ in range(30_000):
            chain = [chain]
        shared = [chain]

        def watch(seconds):
            # No call follows the waking, so no pending call is served before the count is read.
            for _, count in zip(
                map(time.sleep, [0.02] * int(seconds * 50)), map(sys.getrefcount, shared * 999)
            ):
                seen.add(count)

    job = start(program)
    job.tell("watch(3)")
    for _ in range(3):
        assert run(f"holders {job.pid} --json").json()["held_ms"] > 0
    job.read()
    assert job.run("len(seen)") == 1


@within("two-gpus")
def test_an_error_in_a_look_is_logged_and_holds_nothing():
    job = start(KEPT, "count = sys.getrefcount(kept)", VRAMSCOPE_LOG="log")
    job.run("torch.TensorBase.numel = lambda _: 1 / 0")
    run(f"holders {job.pid}").fails(1, "ZeroDivisionError")
    assert job.run("sys.getrefcount(kept) == count, sys.getswitchinterval()") == [True, 0.005]
    logged = Path("log").read_text()
    assert f"[{job.pid}] agent: could not serve request 3: ZeroDivisionError" in logged, logged
    assert "in storages at " in logged and Path("log").stat().st_mode & 0o777 == 0o600
    job.run("torch.TensorBase.numel = lambda self: self._length")
    assert run(f"holders {job.pid} --json").json()["named"] == 8 * MIB


@within("two-gpus")
def test_a_child_that_is_forked_while_threads_are_being_stopped_has_no_traps():
    def program():
        import os
        import sys

        from vramscope._runtime import gil, pause, traps

        def fork_behind_a_gate():
            with pause._untraced():
                gate = traps.Gate()
                with gil.kept():
                    gate.stop_others()
                child = os.fork()
                if child == 0:
                    os._exit(hasattr(sys, "monitoring") and sys.monitoring.get_tool(4) is not None)
                gate.open()
            return os.waitpid(child, 0)[1]

    assert start(KEPT, program).run("fork_behind_a_gate()") == 0


@within("two-gpus")
def test_a_module_is_never_asked_what_it_refers_to():
    """In Python 3.12 before 3.12.6, asking `_asyncio` corrupts it, and the job's next collection never ends."""

    def program():
        import asyncio
        import gc
        import sys
        import types

        from antics import Tensor

        asyncio.run(asyncio.sleep(0.001))
        gc.set_threshold(10**9)
        cycle, asked = [Tensor(1 << 20)], []
        cycle.append(cycle)
        del cycle

        def note(event, arguments):
            if event == "gc.get_referents":
                objects = arguments[0] if len(arguments) == 1 and type(arguments[0]) is tuple else arguments
                asked.append(any(type(each) is types.ModuleType for each in objects))

        sys.addaudithook(note)

    job = start(program)
    for command in harmless.COMMANDS:
        run(f"{command.format(job.pid)} --timeout 20").ok()
    assert job.run("gc.collect(); any(asked), len(asked) > 0") == [False, True]
