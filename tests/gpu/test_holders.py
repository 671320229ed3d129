"""Holders against real PyTorch, and silence on healthy jobs."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MIB, PRELUDE, ROOT, SCRIPTS, VRAMSCOPE, document, findings, mib, vramscope, wait_for

sys.path.append(str(ROOT / "tests/leaks"))
import judge


def test_each_leak_of_the_corpus_is_what_its_remedy_frees(tmp_path, measured):
    answer, corpus, wrong = (
        judge.answers("cuda", tmp_path, VRAMSCOPE_EXECUTABLE=VRAMSCOPE),
        judge.corpus("cuda"),
        {},
    )
    for name, expected in corpus.items():
        try:
            judge.check(expected, answer(name))
        except AssertionError as error:
            wrong[name] = str(error)
    measured(f"{len(corpus) - len(wrong)} of {len(corpus)} leaks")
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())


def test_a_full_notebook_is_usable_again_after_tidy(tmp_path, measured):
    from notebook import ROWS, Notebook, fill, rows

    with Notebook(tmp_path, [VRAMSCOPE, "run", "--"]) as notebook:
        notebook.cell(PRELUDE.replace("int(size)", "size * MIB"))
        fill(notebook)
        assert rows(document("holders", notebook.pid)) == ROWS
        assert "301 MiB  the traceback of cell 5" in notebook.cell("%vramscope")["text/plain"]
        done = document("tidy", notebook.pid, "--yes")["results"][0]
        measured(f"tidy dropped {done['dropped']} and returned {mib(done['returned'])}")
        assert done["returned"] == done["predicted"] >= 300 * MIB
        assert notebook.value("torch.cuda.memory_allocated()") == 40 * MIB
        notebook.cell("step()")
        assert notebook.value("__import__('vramscope').tidy().returned") >= 300 * MIB
        assert notebook.pid in notebook.value(
            "[each.pid for each in __import__('vramscope').sample().processes]"
        )


def test_a_trainers_memory_is_named_and_told_by_kind(start, measured):
    job, answers = start(SCRIPTS / "trainer.py"), []
    for moment in ("between steps", "in a forward pass", "in the next, with gradients"):
        truth, report = job.read(), document("holders", job.pid)
        print(vramscope("holders", job.pid))
        error = max(abs(report["by_kind"][kind] - size) / max(size, 1) for kind, size in truth.items())
        share = report["named"] / report["live"]
        measured(f"{moment}: {share:.1%} of {mib(report['live'])} named; kinds within {error:.2%}")
        answers.append(
            (
                share >= 0.95,
                error <= 0.01,
                ["model", "trainer"] in [row["paths"] for row in report["holders"]],
            )
        )
        job.tell()
    assert answers == [(True, True, True)] * 3


LEAKING = """def train():
    while True:
        net(torch.ones(4096, 2048, device="cuda")).sum().backward(); optimizer.step(); optimizer.zero_grad()
        log.append(torch.empty(MIB, device="cuda"))
        torch.cuda.caching_allocator_alloc(2 * MIB)
        log[-1][0].item()
"""


def test_growth_and_its_lines_are_found_in_a_job_that_trains(puppet):
    job = puppet()
    job(f"""
        import threading, time
        net = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(8)]).cuda()
        optimizer, log = torch.optim.AdamW(net.parameters()), []
        exec(compile({LEAKING!r}, "train.py", "exec"))
        threading.Thread(target=train, daemon=True).start()
        while len(log) < 3: time.sleep(0.01)
    """)
    print(vramscope("holders", job.pid, "--growth", 1, "--lines"))
    report = document("holders", job.pid, "--growth", 2, "--lines")
    first, *others = report["holders"]
    assert first["paths"] == ["log"] and all(row["grown"] < first["grown"] / 20 for row in others)
    lines = [(line["file"], line["line"], line["bytes"] / first["grown"]) for line in report["lines"][:2]]
    assert lines == [("train.py", 4, pytest.approx(1, rel=0.1)), ("train.py", 5, pytest.approx(0.5, rel=0.1))]
    assert not job("torch._C._cuda_isHistoryEnabled()")


def test_a_deleted_compiled_models_graph_pool_is_told_with_what_releases_it(puppet):
    job = puppet()
    job("""
        import gc
        model = torch.compile(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(4096, 4096)).cuda(), mode="reduce-overhead")
        with torch.no_grad():
            for _ in range(4): model(torch.ones(65536, 4096, device="cuda"))
        del model; gc.collect(); torch.cuda.empty_cache()
    """)
    said, stuck = vramscope("holders", job.pid), document("holders", job.pid)["graph_pools"]
    print(said)
    assert stuck > 512 * MIB and "torch.compiler.reset()" in said
    advice = wait_for(
        lambda: [each["advice"] for each in findings(job.pid, "doctor") if each["kind"] == "fragmented"], 10
    )
    assert "torch.compiler.reset()" in advice[0] and "expandable" not in advice[0]
    job("torch.compiler.reset(); gc.collect(); torch.cuda.empty_cache()")
    assert job("torch.cuda.memory_reserved()") < stuck / 4


def test_a_thousand_requests_never_crash_jobs_that_change_tensors_under_other_names(start, measured):
    jobs = [start(SCRIPTS / "restless.py", threads) for threads in ("main", "both") * 5]

    def pester(job):
        job.read()
        assert all(document("holders", job.pid)["named"] > 0 for _ in range(100))
        return job.step()

    with ThreadPoolExecutor(len(jobs)) as pool:
        measured(f"100 requests to each of 10 jobs; their threads' steps: {list(pool.map(pester, jobs))}")


def test_no_hook_or_subclass_code_runs_and_views_and_garbage_are_found(puppet):
    job = puppet()
    job("""
        import gc
        ran = []
        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, *rest):
                ran.append(function.__name__)
                return super().__torch_function__(function, *rest)
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x.sum()
        weight = torch.ones(1, device="cuda", requires_grad=True)
        loud = block(60 * MIB).as_subclass(Loud)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: ran.append("unpack") or x):
            hooked = (weight * 1).expand(10 * MIB).sin().sin().sum()
        custom = Square.apply(weight.expand(5 * MIB) + 1)
        row = block(100 * MIB)[:10]
        sparse = torch.eye(4, device="cuda").to_sparse()
        gc.collect(); gc.disable()
        cycle = [block(50 * MIB)]; cycle.append(cycle); del cycle
        ran.clear()
    """)
    report = document("holders", job.pid, "--garbage")
    rows = {holder["paths"][0]: holder for holder in report["holders"] if len(holder["paths"]) == 1}
    assert (rows["row"]["pinned_by_views"], rows["loud"]["bytes"], rows["custom"]["autograd"]) == (
        100 * MIB,
        60 * MIB,
        20 * MIB,
    )
    assert report["garbage"] == 50 * MIB
    assert job("ran") == []


def test_a_lazy_clone_stays_shared(puppet):
    job = puppet()
    before = job("""
        x = block(100 * MIB)
        y, bare = x._lazy_clone(), x._lazy_clone().untyped_storage()
        torch.cuda.memory_allocated()
    """)
    row = document("holders", job.pid)["holders"][0]
    assert (sorted(row["paths"]), row["bytes"]) == (["bare", "x", "y"], 100 * MIB)
    assert job("torch.cuda.memory_allocated(), torch._C._is_cow_tensor(y)") == [before, True]


def test_graphs_made_on_different_threads_are_told_apart(puppet):
    job = puppet()
    job("""
        import threading
        weight, losses = torch.ones(1, device="cuda", requires_grad=True), []
        for _ in range(5):
            thread = threading.Thread(target=lambda: losses.append((weight.expand(5 * MIB) + 1).sin().sum()))
            thread.start(); thread.join()
    """)
    assert document("holders", job.pid)["holders"][0]["autograd"] == 100 * MIB


def test_healthy_jobs_raise_no_problem_and_survive_being_walked(start, measured):
    jobs = {kind: start(SCRIPTS / "healthy.py", kind) for kind in ("resnet", "transformer", "generation")}
    for job in jobs.values():
        job.read()
    looks, until = 0, time.monotonic() + 75
    while time.monotonic() < until:
        for job in jobs.values():
            assert [found for found in findings(job.pid, "doctor") if found["severity"] == "problem"] == []
            assert document("holders", job.pid)["named"] > 0
        looks += 1
    steps = {kind: len(job.step()) for kind, job in jobs.items()}
    measured(f"{looks} rounds of doctor and holders in 75 s, no problem; steps {steps}")


def test_a_mem_pool_and_the_workspaces_of_new_streams_are_told_as_what_they_are(puppet):
    job = puppet()
    job("""
        pool, square = torch.cuda.MemPool(), torch.ones(512, 512, device="cuda")
        with torch.cuda.use_mem_pool(pool):
            block(600 * MIB)
        for _ in range(8):
            with torch.cuda.stream(torch.cuda.Stream()):
                square @ square
    """)
    notes = {note["cause"]: note for note in document("holders", job.pid)["notes"]}
    assert (
        notes.keys() == {"private_pool_cache", "workspaces"}
        and notes["private_pool_cache"]["bytes"] == 600 * MIB
    )
    assert "one for each of 8 streams: reuse a stream" in notes["workspaces"]["text"]
