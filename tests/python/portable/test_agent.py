"""The agent's promise that a job cannot tell that it is there."""

import os
import signal
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from world import (
    ATTACH,
    CONTEXT,
    HAS_GIL,
    KEPT,
    MIB,
    PYTHON,
    ROOT,
    THREADS,
    VRAMSCOPE,
    Job,
    Ran,
    add_to_scenario,
    entries,
    entry_when,
    entry_with_live,
    events,
    run,
    run_script,
    wait_for,
    within,
    write,
)

if TYPE_CHECKING:
    # The jobs have these names.
    from antics import Tensor, threading, time
    from meddling import announce_and_wait, mocked_library

MEDDLING = "from meddling import *"


@within("two-gpus")
def test_nothing_is_loaded_or_started_before_the_job_uses_cuda():
    def script():
        import os
        import sys

        loaded = [name in sys.modules for name in ("torch", "vramscope.agent.service")]
        print(len(os.listdir("/proc/self/task")), *loaded)

    assert run_script(script).ok() == "1 False False\n"
    job = Job.attached()
    assert job.run(f"{THREADS}, 'libcuda' in open('/proc/self/maps').read()") == [1, False]
    assert job.run(f"torch.cuda.init(); {THREADS}, threading.active_count()") == [2, 1]
    assert events(job.pid) == []


@within("two-gpus")
def test_subprocesses_and_early_forks_attach_in_their_own_right():
    parent = Job.attached()
    spawned, forked = parent.run(
        "[spawn(8 * MIB), *forks(1, prepare=lambda: globals().update(own=Tensor(16 * MIB)))]"
    )
    entry_with_live(spawned, 8 * MIB)
    entry_with_live(forked, 16 * MIB)


@within("two-gpus")
def test_a_late_fork_is_never_given_its_parents_figures():
    parent = Job.attached(KEPT)
    [child] = parent.run("forks(1)")
    add_to_scenario(f"process gpu=0 pid={child} used={CONTEXT}")
    [entry] = entries(child)
    assert (entry["attached"], entry["memory"]["live"]) == (False, None)


@within("eight-gpus")
def test_the_environments_sitecustomize_and_late_visible_devices_take_effect():
    own = write("site/sitecustomize.py", "import builtins; builtins.customised = True")
    job = Job(
        [VRAMSCOPE, "run", "--", VRAMSCOPE, "run", PYTHON],
        "from antics import *; os.environ['CUDA_VISIBLE_DEVICES'] = '6'",
        KEPT,
        PYTHONPATH=f"{own.parent}:{os.environ['PYTHONPATH']}",
    )
    assert job.run("customised, sys.modules['sitecustomize'].__file__") == [True, str(own)]
    # Its cuda:0 is NVML's 6 and /dev/nvidia3.
    assert entry_with_live(job.pid, 8 * MIB)["gpu"] == 6


@within("two-gpus")
def test_a_failing_agent_is_silent_in_the_job_and_visible_in_the_monitor():
    job = Job.attached("del torch.cuda.memory_stats_as_nested_dict", KEPT, stderr=subprocess.PIPE)
    entry = entry_when(job.pid, lambda entry: "AttributeError" in str(entry["unknown_reason"]))
    assert entry["memory"]["live"] is None
    assert job.finish() == (0, "")


@within("two-gpus")
def test_a_python_without_memfd_create_still_attaches():
    job = Job.attached(
        "from vramscope._runtime.stdlib import posix; vars(posix).pop('memfd_create', None)", KEPT
    )
    entry_with_live(job.pid, 8 * MIB)


@within("two-gpus")
def test_a_script_that_exits_while_the_agent_samples_never_changes_its_status_or_output():
    # Forks spare 500 starts of Python. Each attaches by itself, samples without a pause, and
    # leaves through the interpreter's whole shutdown at a moment of its own.
    def script():
        import os
        import sys
        import time

        import torch
        from vramscope.agent import service

        service._TICK_SECONDS = 0
        for turn in range(500):
            if os.fork() == 0:
                kept = torch.Tensor(8)
                assert service._agent.pid == os.getpid()
                time.sleep(turn % 25 / 5000)
                print("out")
                sys.exit(7)
            assert os.wait()[1] == 7 << 8

    assert run_script(script).outcome == (0, "out\n" * 500, "")


@within("two-gpus")
def test_the_jobs_finalisers_never_run_on_the_agents_thread():
    def program():
        import gc

        kept, ran_on = Tensor(8 * MIB), set()
        Tensor(8 * MIB + 1)

        class Cycle:
            def __init__(self):
                self.me = self

            def __del__(self):
                ran_on.add(threading.current_thread().name)

        def make_a_collection_due():
            gc.collect()
            while gc.get_count()[0] < gc.get_threshold()[0] - 30 < 5000:
                Cycle()

    job = Job.attached(program)
    for _ in range(10):
        job.run("make_a_collection_due()")
        run(f"empty-cache {job.pid} --dry-run").ok()
    assert job.run("gc.collect(); list(ran_on)") == ["MainThread"]


@within("two-gpus")
def test_a_finder_that_asks_every_other_finder_does_not_break_an_import():
    def script():
        import sys

        class Finder:
            def find_spec(self, *request):
                specs = (other.find_spec(*request) for other in sys.meta_path if other is not self)
                return next(filter(None, specs), None)

        sys.meta_path.insert(1, Finder())
        import torch

        torch.Tensor(8)
        print("vramscope.agent.service" in sys.modules)

    assert run_script(script).ok() == "True\n"


@within("two-gpus")
def test_the_bootstrap_directory_works_under_any_name():
    own = write("site/sitecustomize.py", "print('customised')")
    ran = Ran(PYTHON, "-B", "-c", "", PYTHONPATH=f"{ROOT}/assets/python:{own.parent}")
    assert ran.outcome == (0, "customised\n", "")


@within("two-gpus")
def test_the_job_never_reads_a_threshold_of_the_agents():
    # It imports the collector's functions before it attaches, and tunes them during requests.
    job = Job.plain(MEDDLING, KEPT, ATTACH, "tuner = Tuner(); beats(2)")
    # Python 3.8 cannot stop the tuner's thread for a look at the holders.
    request = "holders" if HAS_GIL and job.run("sys.version_info >= (3, 9)") else "empty-cache"
    for _ in range(3):
        run(f"{request} {job.pid}").ok()
    assert job.run("tuner.stop()") == [[], True]


@within("two-gpus")
def test_a_threshold_that_the_job_sets_takes_effect():
    job = Job.attached(MEDDLING, KEPT)
    collections = "gc.get_stats()[0]['collections']"
    job.run(f"gc.set_threshold(0); beats(2); before = {collections}")
    assert job.run(f"many = [[] for _ in range(50_000)]; {collections} - before") == 0
    job.run("gc.set_threshold(100); beats(2)")
    wait_for(lambda: job.run(f"many += [[] for _ in range(500)]; {collections} > before"))
    assert job.run("gc.get_threshold()[0]") == 100


@within("two-gpus")
def test_the_jobs_mocks_are_never_called():
    def program():
        with mocked_library() as called:
            early = None
            kept = Tensor(16 * MIB)
            announce_and_wait()

    # The agent starts before the mocks, or under them. The modules that it needs are loaded
    # beforehand, since their own imports are not under test.
    for first in ("early = Tensor(8 * MIB)", "import ctypes, dis, inspect, mmap, re, typing"):
        job = Job.attached(MEDDLING, first, program, PYTHON_GIL="1")
        entry_when(job.pid, lambda entry: entry["memory"]["live"] == 16 * MIB and entry["stale_ms"] is None)
        assert run(f"holders {job.pid} --json --garbage").json()["named"] == 16 * MIB
        run(f"empty-cache {job.pid}").ok()
        job.run("")
        assert job.run("called") == [], first


@within("two-gpus")
def test_the_agents_thread_blocks_every_signal_but_faults():
    job = Job.attached(MEDDLING, KEPT, "beats(2)")
    thread = job.run("max(map(int, os.listdir('/proc/self/task')))")
    status = Path(f"/proc/{job.pid}/task/{thread}/status").read_text()
    mask = int(status.partition("SigBlk:")[2].split()[0], 16)
    blocked = {number for number in signal.Signals if mask >> (number - 1) & 1}
    assert blocked >= {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    assert not blocked & {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


@within("two-gpus")
def test_an_exiting_jobs_last_figures_are_marked_as_old():
    def program():
        import atexit

        # Handlers run in reverse, so this one runs once the agent has stopped.
        @atexit.register
        def linger():
            late = Tensor(5120 * MIB)
            print(0, flush=True)
            time.sleep(3600)

        kept = Tensor(256 * MIB)

    job = Job.attached(program)
    entry_when(job.pid, lambda entry: entry["memory"]["other"] == CONTEXT)
    job.tell("more = Tensor(64 * MIB); sys.exit()")
    job.read()
    [entry] = entries(job.pid)
    assert entry["memory"]["other"] is None and entry["stale_ms"] is not None, entry
    assert entry["memory"]["live"] == 320 * MIB
    assert "exiting" in entry["unknown_reason"]
