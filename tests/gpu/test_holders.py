"""Holders against real PyTorch, and silence on healthy jobs."""

import time

from harness import MIB, SCRIPTS, document, findings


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


def test_walking_a_job_that_is_always_changing_its_tensors_never_crashes_it(puppet):
    job = puppet()
    job("""
        import threading, torchvision
        model = torch.nn.Sequential(*[torchvision.models.resnet.BasicBlock(2, 2) for _ in range(6)]).cuda()
        optimizer, steps, kept = torch.optim.AdamW(model.parameters()), [], [None]
        def train():
            while True:
                model(torch.randn(2, 2, 4, 4, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                setattr(model[0].conv1.weight, "grad", torch.zeros(2, 2, 3, 3, device="cuda"))
                kept[0] = model[0].conv1.weight.sin()
                kept[0].add_(1).relu_()
                kept[0].detach_()
                steps.append(None)
        threading.Thread(target=train, daemon=True).start()
    """)
    for _ in range(60):
        assert document("holders", job.pid)["named"] > 0
    assert job("len(steps)") > 60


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
