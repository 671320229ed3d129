"""`vramscope tidy` drops the very objects that it listed, and runs none of the job's finalisers."""

import os
import subprocess
from typing import TYPE_CHECKING

from world import ATTACH, CONTEXT, HAS_GIL, MIB, VRAMSCOPE, Job, entries, run, wait_for, within

if TYPE_CHECKING:
    # The jobs have these names.
    from antics import Tensor, sys, threading, time


def prelude():
    import gc

    gc.collect()
    gc.set_threshold(10**9)

    def fail(*_):
        batch = Tensor(50 * MIB)
        raise MemoryError

    def keep_error(make):
        try:
            fail(make())
        except MemoryError:
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()

    def litter(*parts):
        cycle = list(parts)
        cycle.append(cycle)


def start(*code):
    return Job.attached("from models import *", prelude, *code, PYTHON_GIL="1")


def live(job):
    if not HAS_GIL:
        # A free-threaded Python frees an object only when the thread that made it runs.
        job.run("from meddling import beats; beats(2)")
    return job.run("torch.cuda._sum(0, 'allocated_size')") // MIB


def tidied(job):
    return run(f"tidy {job.pid} --yes --json").json()["results"][0]


UNTIDY = "kept = Tensor(8 * MIB); litter(Tensor(20 * MIB)); keep_error(lambda: kept); Tensor(4 * MIB)"


@within("two-gpus")
def test_tidy_lists_asks_and_returns_what_it_predicted():
    job = start(UNTIDY)
    listed = run(f"tidy {job.pid} --dry-run --readonly").ok()
    assert "50 MiB  sys.last_traceback" in listed and "20 MiB  garbage" in listed, listed
    run(f"tidy {job.pid}").fails(1, "nothing was dropped", "--yes")
    run(f"tidy {job.pid} --yes --readonly").fails(1, "--readonly")
    assert live(job) == 78

    done, missing = run(f"tidy {job.pid} 99999 --yes --json").json()["results"]
    assert live(job) == 8
    if not HAS_GIL:
        done["returned"] += run(f"empty-cache {job.pid} --json").json()["results"][0]["returned"]
    assert (done["predicted"], done["returned"], done["error"]) == (74 * MIB, 74 * MIB, None)
    assert done["dropped"] == ["sys.last_traceback", "garbage"]
    assert "no such process" in missing["error"]


@within("two-gpus")
def test_the_functions_answer_inside_a_job():
    job = start(UNTIDY, "import vramscope")
    assert job.run("vramscope.holders().holders[0].paths") == ['sys.last_traceback → fail() local "batch"']
    assert "20 MiB  is garbage" in job.run("str(vramscope.holders())")
    assert job.run("done = vramscope.tidy(); done.dropped, done.predicted, done.returned") == [
        ["sys.last_traceback", "garbage"],
        74 * MIB,
        74 * MIB,
    ]
    assert job.run("[(each.pid, each.live) for each in vramscope.sample().processes]") == [[job.pid, 8 * MIB]]
    assert f"{job.pid} (live 8 MiB" in job.run("repr(vramscope.sample())")
    # The caller's own variables count, and are freed as usual afterwards.
    job.run("def work(): x = Tensor(30 * MIB); return vramscope.holders().holders[0].paths")
    assert job.run("work(), torch.cuda._sum(0, 'allocated_size')") == [['work() local "x"'], 8 * MIB]


def finalisers():
    import weakref

    ran, lock = [], threading.Lock()

    class Loader:
        """Like a DataLoader's iterator, it joins its thread as it goes."""

        def __init__(self, size):
            self.buffer, self.done = Tensor(size), threading.Event()
            self.thread = threading.Thread(target=self.done.wait, daemon=True)
            self.thread.start()

        def __del__(self):
            with lock:
                self.done.set()
                self.thread.join()
                ran.append(threading.get_ident())

    class Watched:
        def __init__(self):
            weakref.finalize(self, lambda: ran.append(threading.get_ident()))

    def train(is_wanted):
        while is_wanted():
            with lock:
                time.sleep(0.002)
                sum(range(9999))


@within("two-gpus")
def test_what_has_a_finaliser_is_left_for_the_jobs_own_thread():
    for is_at_work in (False, True):
        job = start(finalisers, "keep_error(lambda: [Loader(3 * MIB), Watched()])")
        job.run("litter(Tensor(20 * MIB)); litter(Loader(4 * MIB), Watched()); litter(Watched())")
        if is_at_work:
            job.tell("train(lambda: not os.path.exists('stop'))")
        done = tidied(job)
        if is_at_work:
            open("stop", "w").close()
            job.read()
        assert done["dropped"] == ["sys.last_traceback", "garbage"], done
        assert [(note["cause"], note["bytes"] // MIB) for note in done["notes"]] == [("finalisers", 7)]
        assert (done["predicted"] // MIB, live(job), job.run("ran")) == (70, 7, [])
        # The note's remedy.
        job.run("import vramscope; vramscope.tidy()")
        assert (live(job), job.run("ran == [threading.get_ident()] * 5")) == (0, True)


@within("two-gpus")
def test_no_collection_is_made_that_the_job_ruled_out_or_that_was_not_listed():
    counted = "sum(each['collections'] for each in gc.get_stats())"
    for setting in ("gc.disable()", "gc.set_threshold(0)"):
        job = start(setting, "litter(Tensor(20 * MIB)); keep_error(list); import vramscope")
        before, done = job.run(counted), tidied(job)
        assert (done["dropped"], done["notes"][0]["cause"]) == (["sys.last_traceback"], "collector_off")
        assert (job.run("vramscope.tidy().dropped"), live(job), job.run(counted)) == ([], 20, before)
        assert "the collector is off: `gc.collect()` frees it" in " ".join(
            run(f"holders {job.pid}").ok().split()
        )
    job = start("kept = Tensor(MIB); litter(object())")
    before = job.run(counted)
    assert (tidied(job)["dropped"], job.run(counted)) == ([], before)


@within("two-gpus")
def test_a_scripts_own_names_are_no_shells():
    job = start("_oh = {1: Tensor(9 * MIB)}; import builtins; builtins._ = Tensor(MIB)")
    assert (tidied(job)["dropped"], live(job)) == ([], 10)
    assert run(f"holders {job.pid} --json").json()["holders"][0]["paths"] == ["_oh[1]"]


def asked(job):
    """A `tidy` whose question stands. Returns a function that says yes, and gives all that it printed."""
    ours, its = os.openpty()
    command = [VRAMSCOPE, "tidy", str(job.pid)]
    with open("question", "w") as question:
        tidy = subprocess.Popen(command, stdin=its, stdout=subprocess.PIPE, stderr=question, encoding="utf-8")
    wait_for(lambda: "Go ahead?" in open("question").read())

    def agree():
        os.write(ours, b"y\n")
        return tidy.communicate()[0]

    return agree


@within("two-gpus")
def test_what_came_after_the_list_is_not_dropped():
    job = start("import builtins; sys.ps1 = '>>> '; builtins._ = [Tensor(9 * MIB)]")
    agree = asked(job)
    # The second list may well get the first one's address.
    job.run("builtins._ = None; builtins._ = [Tensor(9 * MIB)]; keep_error(list)")
    # Nor does another monitor's list take the place of the one that was shown.
    assert "sys.last_traceback" in run(f"tidy {job.pid} --dry-run").ok()
    assert "9 MiB  was not dropped, as it has changed" in agree()
    assert live(job) == 59
    asked(job)()
    assert live(job) == 0


@within("two-gpus")
def test_garbage_that_has_a_finaliser_stays_garbage():
    job = start(finalisers, "litter(Tensor(20 * MIB)); litter(Loader(4 * MIB)); litter(Watched())")
    assert (tidied(job)["dropped"], live(job), job.run("ran")) == (["garbage"], 4, [])
    assert job.run("gc.collect(); len(ran), hasattr(sys, 'last_value')") == [2, False]
    assert live(job) == 0


@within("two-gpus")
def test_a_finaliser_behind_a_reference_that_the_collector_cannot_see_does_not_run():
    def program():
        import datetime

        class Zone(datetime.tzinfo):
            def __del__(self):
                ran.append(threading.get_ident())

        ran = []

    job = start(program, "keep_error(lambda: datetime.time(tzinfo=Zone()))")
    assert (tidied(job)["dropped"], live(job), job.run("ran")) == (["sys.last_traceback"], 0, [])
    assert job.run("del sys.last_value; ran == [threading.get_ident()]")


@within("two-gpus")
def test_a_search_that_could_not_be_made_is_told():
    job = start("litter(Tensor(20 * MIB)); records = [[] for _ in range(1_600_000)]")
    said = run(f"tidy {job.pid} --dry-run").ok()
    assert "20 MiB  is unnamed, in a job too large to search" in said, said


@within("two-gpus")
def test_garbage_is_freed_wherever_it_is_in_the_collectors_lists():
    job = start("old = [[Tensor(MIB)]]; old[0].append(old); gc.collect(); x = Tensor(8 * MIB)")
    job.run("for _ in range(5000): litter(x)\ndel x, old")
    assert (tidied(job)["dropped"], live(job)) == (["garbage"], 0)


@within("two-gpus")
def test_the_function_spares_a_cache_that_an_earlier_cupy_graph_may_use():
    capture = "stream = cupy.cuda.Stream(); stream.begin_capture(); cupy.empty(30 * MIB); graph = stream.end_capture()"
    job = Job.plain("import cupy", capture, ATTACH.rpartition(";")[0], PYTHON_GIL="1")
    assert job.run("vramscope.tidy().returned") == 0
    assert entries(job.pid)[0]["memory"]["used"] == CONTEXT + 30 * MIB
