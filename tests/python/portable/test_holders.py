"""`vramscope holders`, and its promise to leave the job as it found it."""

import signal
from typing import TYPE_CHECKING

from world import CONTEXT, HAS_GIL, KEPT, MIB, Job, entry_when, run, run_in_background, wait_for, within

if TYPE_CHECKING:
    # The jobs have these names.
    from antics import Tensor, sys, threading, time, torch
    from models import Box, Net

BETWEEN_THE_LOOKS = "import meddling; meddling.wait_for_the_first_look()"
# The stand-in's allocator searches all its segments, and its driver logs each.
FAST_ALLOCATIONS = "torch.cuda.allocate_without_driver()"


def settle(job):
    """A free-threaded Python frees what another thread let go of only when its owner runs, so the two take turns."""
    if not HAS_GIL:
        job.run("from meddling import beats; beats(2)")


def start(*code):
    # A free-threaded Python is refused while its GIL is off.
    return Job.attached("from models import *", *code, PYTHON_GIL="1")


def report(job, flags=""):
    return run(f"holders {job.pid} --json {flags}").json()


def report_within_two_seconds(job):
    """On a busy machine, so short a request may go unanswered."""

    def answered():
        ran = run(f"holders {job.pid} --json --timeout 2")
        return ran.code == 0 and ran.json()

    return wait_for(answered)


def rows(job):
    """Each row's MiB and paths."""
    found = report(job)
    assert found["partial"] is None, found
    return [(holder["bytes"] // MIB, holder["paths"]) for holder in found["holders"]]


@within("two-gpus")
def test_a_row_lists_every_name_that_must_go():
    job = start("nets, optimizers, schedulers = three_lists()")
    assert rows(job) == [(300, ["nets", "optimizers", "schedulers[*].optimizer"])]
    job.run("del nets, optimizers, schedulers[1]")
    settle(job)
    assert rows(job) == [(150, ["schedulers[0].optimizer"])]
    job.run("del schedulers")
    settle(job)
    assert (
        run(f"holders {job.pid}").ok().startswith(f"{job.pid} has no live memory.\n\n   paused  for under ")
    )


@within("two-gpus")
def test_paths_are_those_that_the_author_wrote():
    def program():
        pipeline = Box(unet=Net(weight=Tensor(90 * MIB)), vae=Net(weight=Tensor(80 * MIB)))

        def train():
            losses = [Tensor(35 * MIB), Tensor(35 * MIB)]
            ready.set()
            time.sleep(3600)

        ready = threading.Event()
        threading.Thread(target=train, daemon=True).start()
        ready.wait()
        results = {n: Tensor(60 * MIB if n == 12 else 512) for n in range(20)}

        def step():
            x = Tensor(50 * MIB)
            return 1 / 0

        try:
            step()
        except ZeroDivisionError:
            sys.last_traceback = sys.exc_info()[2]
        hook = (lambda kept: lambda: kept)(Tensor(45 * MIB))

        class Registry:
            cache = {"a": Tensor(40 * MIB)}  # noqa: RUF012

        def batches(big):
            yield

        loader = batches(Tensor(30 * MIB))
        threading.leak = Tensor(20 * MIB)
        first = second = [Tensor(10 * MIB)]

    job = start(program)
    assert rows(job)[:10] == [
        (90, ["pipeline.unet"]),
        (80, ["pipeline.vae"]),
        (70, ['train() local "losses"']),
        (60, ["results"]),
        (50, ['sys.last_traceback → step() local "x"']),
        (45, ['hook → <lambda>() closure "kept"']),
        (40, ["Registry.cache['a']"]),
        (30, ['loader → batches() local "big"']),
        (20, ["threading.leak"]),
        (10, ["first", "second"]),
    ]
    assert job.run("len(results), bool(sys.last_traceback)") == [20, True]


@within("two-gpus")
def test_views_garbage_and_the_unnamed_are_pointed_out():
    def program():
        import gc

        gc.disable()
        row = Tensor(MIB, viewing=Tensor(100 * MIB))
        cycle = Box(tensor=Tensor(50 * MIB))
        cycle.me = cycle
        del cycle
        torch.cuda._allocate(32 * MIB, 0)
        torch.cuda._allocate(7 * MIB, 0)

    job = start(program)
    said = run(f"holders {job.pid}").ok()
    for words in (
        "100 MiB  row",
        "`.clone()` them",
        "50 MiB  is garbage",
        "32 MiB  is in cuBLAS",
        "7 MiB  is unnamed",
    ):
        assert words in said.replace(".0 MiB", " MiB"), said
    found = report(job)
    assert (found["live"], found["named"], found["garbage"]) == (189 * MIB, 100 * MIB, 50 * MIB)


@within("two-gpus")
def test_a_busy_job_is_searched_further_for_what_stays_and_not_for_its_temporaries():
    def program():
        import gc
        import itertools

        gc.disable()
        kept = Tensor(8 * MIB)

        def work(cycle_bytes):
            cycle = Box(tensor=Tensor(cycle_bytes))
            cycle.me = cycle
            del cycle
            block = torch.cuda._allocate(2 * MIB, 0)
            for size in itertools.cycle(range(2 * MIB + 512, 2 * MIB + 51_200, 512)):
                earlier, block = block, torch.cuda._allocate(size, 0)
                torch.cuda._free(earlier)

    for cycle_bytes, garbage in ((512, None), (4 * MIB, 4 * MIB)):
        job = start(program)
        job.tell(f"work({cycle_bytes})")

        def once_at_work(job=job, before=10 * MIB + cycle_bytes):
            found = report(job)
            return found["live"] > before and found

        found = wait_for(once_at_work)
        assert (found["named"], found["garbage"]) == (8 * MIB, garbage), found
        notes = {note["cause"]: note["bytes"] for note in found["notes"]}
        assert garbage or notes["temporaries"] >= 2 * MIB
        job.process.kill()


@within("two-gpus")
def test_none_of_the_jobs_code_is_run():
    def program():
        ran = []

        def trap(name):
            return lambda *_: ran.append(name) or 1

        def traps():
            names = "repr str len iter eq hash bool getattr getattribute getitem contains instancecheck subclasscheck"
            return {f"__{name}__": trap(name) for name in names.split()}

        meta = type("Meta", (type,), traps())
        extras = {name: property(trap(name)) for name in ("__class__", "__dict__", "grad")}
        extras.update(traps(), items=trap("items"))
        kinds = [meta("Trap", (base,), dict(extras)) for base in (object, dict, list, type(sys))]
        plain, table, row = (kind() for kind in kinds[:3])
        sys.modules["trap"] = kinds[3]("trap")
        object.__setattr__(plain, "x", Tensor(3 * MIB))
        dict.update(table, {plain: Tensor(2 * MIB)})
        list.append(row, Tensor(MIB))
        many = [kinds[0]() for _ in range(50)]
        ran.clear()

    job = start(program)
    assert report(job, "--garbage")["named"] == 6 * MIB
    assert job.run("ran") == []


@within("two-gpus")
def test_a_local_that_is_deleted_after_a_walk_is_freed():
    def program():
        ready, go, done = (threading.Event() for _ in range(3))

        def work():
            x = Tensor(8 * MIB)
            ready.set()
            go.wait()
            del x
            done.set()
            time.sleep(3600)

        threading.Thread(target=work, daemon=True).start()
        ready.wait()

    job = start(program)
    assert rows(job) == [(8, ['work() local "x"'])]
    assert job.run("go.set(); done.wait(); torch.cuda._sum(0, 'allocated_size')") == 0


@within("two-gpus")
def test_a_tuple_under_construction_survives_a_search_for_garbage():
    def program():
        kept, errors, built, stop = Tensor(MIB), [], [0], []
        sys.setswitchinterval(1e-5)

        def build():
            while not stop:
                try:
                    tuple([number] for number in range(3000))
                    built[0] += 1
                except SystemError as error:
                    errors.append(str(error))

    job = start(program, "import signal; signal.signal(signal.SIGUSR1, lambda *_: stop.append(1))")
    job.tell("build()")
    for _ in range(5):
        assert report(job, "--garbage")["named"] == MIB
    job.process.send_signal(signal.SIGUSR1)
    assert job.read() == {"value": None}
    assert job.run("errors, built[0] > 0") == [[], True]


@within("two-gpus")
def test_an_answer_that_ran_out_of_time_says_so():
    job = start("first = Tensor(MIB); chain = None", "for _ in range(2_000_000): chain = [chain]")
    found = report_within_two_seconds(job)
    assert found["partial"] and found["named"] == MIB, found


@within("two-gpus")
def test_every_route_from_one_root_is_listed_and_an_odd_class_spoils_nothing():
    def program():
        trainer = Box(history=[Tensor(9 * MIB)])
        trainer.logger = Box(buffer=trainer.history, trainer=trainer)

        class Slotted:
            __slots__ = ("x",)

        class Odd(Box):
            get = Slotted.x

        odd = Odd(tensor=Tensor(MIB))

    assert rows(start(program)) == [(9, ["trainer.history", "trainer.logger.buffer"]), (1, ["odd.tensor"])]


def changing_under_another_name():
    """As PyTorch does, `bump` lets go of the interpreter's lock half-way through a change, and stays busy."""
    import ctypes
    import itertools
    import operator

    is_torn, torn_reads, steps, stop = [False], [], [0], []
    torch.TensorBase.is_leaf = property(lambda _: not is_torn[0] or torn_reads.append(1))
    x, scratch = Tensor(MIB), ctypes.create_string_buffer(4 * MIB)
    bump = zip(
        itertools.starmap(operator.setitem, itertools.repeat((is_torn, 0, True))),
        itertools.starmap(ctypes.CDLL(None).memset, itertools.repeat((scratch, 0, 4 * MIB))),
        itertools.starmap(operator.setitem, itertools.repeat((is_torn, 0, False))),
    ).__next__

    def work():
        while not stop:
            bump()
            steps[0] += 1


@within("two-gpus")
def test_no_field_is_read_while_the_main_thread_changes_it():
    job = start(
        changing_under_another_name, "import signal; signal.signal(signal.SIGUSR1, lambda *_: stop.append(1))"
    )
    job.tell("work()")
    for _ in range(10):
        assert rows(job) == [(1, ["x"])]
    job.process.send_signal(signal.SIGUSR1)
    assert job.read() == {"value": None}
    assert job.run("torn_reads, steps[0] > 0") == [[], True]


@within("two-gpus")
def test_no_field_is_read_while_another_thread_changes_it():
    job = start(changing_under_another_name, "threading.Thread(target=work, daemon=True).start()")
    if job.run("sys.version_info < (3, 9)"):
        # Python 3.8 has no way to stop a thread other than the main one.
        run(f"holders {job.pid} --timeout 2").fails(1, "may be changing a tensor")
    else:
        for _ in range(10):
            assert rows(job) == [(1, ["x"])]
    before = job.run("steps[0]")
    wait_for(lambda: job.run("steps[0]") > before)
    assert job.run("torn_reads") == []


@within("two-gpus")
def test_a_thread_that_never_leaves_a_c_call_gets_a_refusal():
    def program():
        import ctypes

        lock, libc = ctypes.c_int(), ctypes.CDLL(None)
        libc.pthread_spin_init(ctypes.byref(lock), 0)
        libc.pthread_spin_lock(ctypes.byref(lock))
        threading.Thread(target=libc.pthread_spin_lock, args=(ctypes.byref(lock),), daemon=True).start()

    job = start(KEPT, program)
    run(f"holders {job.pid} --timeout 3").fails(1, "may be changing a tensor")
    job.run("libc.pthread_spin_unlock(ctypes.byref(lock))")
    assert rows(job) == [(8, ["kept"])]


@within("two-gpus")
def test_a_lazy_clone_is_not_copied():
    job = start(
        "x = Tensor(8 * MIB); y = torch._lazy_clone(x); bare = torch._lazy_clone(x).untyped_storage()"
    )
    assert rows(job) == [(8, ["x", "y", "bare"])]
    assert job.run("torch.cuda._sum(0, 'allocated_size')") == 8 * MIB


def slow_to_walk():
    """A job whose walks last for as long as they are allowed to."""
    return start("from meddling import *", KEPT, "hold_up_walks()")


def until_walking(job, is_walking):
    wait_for(lambda: job.run("agent_is_in('explain')") == is_walking)


@within("two-gpus")
def test_a_walk_stops_when_its_requester_is_interrupted_or_killed():
    job = slow_to_walk()
    for ending in (signal.SIGINT, signal.SIGKILL):
        request = run_in_background(f"holders {job.pid} --timeout 600")
        until_walking(job, True)
        request.send_signal(ending)
        request.wait()
        until_walking(job, False)


@within("two-gpus")
def test_figures_stay_fresh_during_a_walk():
    job = slow_to_walk()
    run_in_background(f"holders {job.pid} --timeout 600")
    until_walking(job, True)
    job.run("more = Tensor(16 * MIB)")
    entry_when(job.pid, lambda it: (it["memory"]["live"], it["memory"]["other"]) == (24 * MIB, CONTEXT))
    assert job.run("beats(2); agent_is_in('explain')")


@within("two-gpus")
def test_any_name_survives_the_reply():
    name = 'a"b\\c é😀'
    assert rows(start(f"globals()[{name!r}] = Tensor(MIB)")) == [(1, [name])]


@within("two-gpus")
def test_the_padding_of_a_models_blocks_is_no_part_of_its_weights():
    job = start(
        "net = Net(weight=Tensor(10 * MIB))",
        "net._parameters['weight'].untyped_storage()._segment['requested_size'] = 9 * MIB",
    )
    found = report(job)
    assert (found["named"], found["by_kind"]["weights"], found["by_kind"]["tensors"]) == (
        10 * MIB,
        9 * MIB,
        MIB,
    )


@within("two-gpus")
def test_kinds_add_up_and_many_rows_fit_a_small_screen():
    job = start(
        "nets, optimizers, _ = three_lists()",
        "globals().update({f'x{n}': Tensor((9 + n) * MIB) for n in range(40)})",
    )
    found = report(job)
    assert {kind: size // MIB for kind, size in found["by_kind"].items() if size} == {
        "weights": 100,
        "optimizer": 200,
        "tensors": 1140,
    }
    assert found["holders"][0]["by_kind"]["optimizer"] == 200 * MIB
    lines = run(f"holders {job.pid}").ok().splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80, lines
    assert any("is named, in smaller rows" in line for line in lines) and "CUDA's context" in lines[-2], lines
    assert "x0  ([9437184] uint8)\n" in run(f"holders {job.pid} --expand").ok()


@within("two-gpus")
def test_growth_puts_what_grew_first_even_if_it_is_replaced_as_it_grows():
    def program():
        still, log, joined, shrinking = (
            Tensor(500 * MIB),
            [Tensor(MIB)],
            Tensor(4 * MIB),
            [Tensor(MIB), Tensor(2 * MIB)],
        )

    job = start(program)
    job.tell(f"{BETWEEN_THE_LOOKS}; log += [Tensor(3 * MIB)]; joined = Tensor(12 * MIB); del shrinking[1]")
    found = report(job, "--growth 3")
    grown = [(row["paths"][0], row["grown"] // MIB) for row in found["holders"]]
    assert grown == [("joined", 8), ("log", 3), ("still", 0), ("shrinking", -2)]
    assert found["grown"] == 9 * MIB and found["over_ms"] >= 3000
    assert "Nothing that has a name grew" in run(f"holders {job.pid} --growth 0.2").ok()
    assert run(f"holders {job.pid} --lines").code == 2


@within("two-gpus")
def test_lines_are_recorded_only_meanwhile_and_never_over_the_jobs_own_recording():
    job = start(KEPT, "from meddling import agent_is_in; is_recording = torch._C._cuda_isHistoryEnabled")
    request = run_in_background(f"holders {job.pid} --growth 600 --lines")
    wait_for(lambda: job.run("is_recording()"))
    request.kill()
    wait_for(lambda: not job.run("is_recording()"))

    # The job starts its own in the middle of ours, and then has it on from the start.
    request = run_in_background(f"holders {job.pid} --growth 600 --lines")
    wait_for(lambda: job.run("agent_is_in('scanned')"))
    job.run("torch.cuda.memory._record_memory_history('all')")
    request.kill()
    wait_for(lambda: not job.run("agent_is_in('explain')"))
    assert report(job, "--growth 0.2 --lines")["lines"] == []
    assert job.run("torch._C.history") == ["state", None, "state", "all"]


@within("two-gpus")
def test_the_tensors_of_a_long_container_are_read_in_bulk_and_still_counted_once():
    def program():
        big = Tensor(8 * MIB)
        views = [Tensor(512, viewing=big) for _ in range(6000)]
        records = [{"state": Tensor(512), "step": step} for step in range(6000)]
        again, last = records[:5500], records[-1]["state"]

    found = report(start(FAST_ALLOCATIONS, program))
    assert (found["partial"], found["named"]) == (None, 8 * MIB + 6000 * 512)
    assert [(row["paths"], row["storages"]) for row in found["holders"]] == [
        (["big", "views"], 1),
        (["records", "again"], 6000 - 1),
        (["records", "last"], 1),
    ]


@within("two-gpus")
def test_a_suspended_coroutines_variables_have_the_names_that_its_author_wrote():
    def program():
        import asyncio

        async def handle():
            logits = Tensor(9 * MIB)
            await asyncio.sleep(3600)

        async def main():
            model = Net(weight=Tensor(30 * MIB))
            tasks = [asyncio.create_task(handle()) for _ in range(2)]
            asyncio.get_running_loop().call_later(0.01, ready.set)
            await asyncio.sleep(3600)

        ready = threading.Event()
        threading.Thread(target=lambda: asyncio.run(main()), daemon=True).start()
        ready.wait()

    assert rows(start(program)) == [(30, ['main() local "model"']), (18, ['handle() local "logits"'])]


@within("two-gpus")
def test_workspaces_of_the_sizes_that_the_user_chose_are_named():
    sizes = "os.environ.update(CUBLAS_WORKSPACE_CONFIG=':4096:3', CUBLASLT_WORKSPACE_SIZE='20480')"
    job = start(KEPT, sizes, "for mib in (12, 20, 24): torch.cuda._allocate(mib * MIB, 0)")
    assert run(f"holders {job.pid} --json").json()["workspaces"] == 32 * MIB


@within("two-gpus")
def test_a_workspace_for_each_new_stream_is_told_as_that_and_as_growth():
    def program():
        def multiply_on(streams):
            for stream in streams:
                torch.cuda._allocate(32 * MIB, 0)["stream"] = stream

    job = start(KEPT, program, "multiply_on([0])")
    assert "going by their sizes; they stay until exit" in run(f"holders {job.pid}").ok()
    job.tell(f"{BETWEEN_THE_LOOKS}; multiply_on(range(1, 9))")
    said = " ".join(run(f"holders {job.pid} --growth 3").ok().split())
    assert "+256 MiB is in cuBLAS workspaces, one for each of 9 streams: reuse a stream" in said, said
    assert "Nothing" not in said and "in no row" not in said, said
