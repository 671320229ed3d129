"""The questions that users bring. Q4 is in test_orphans.py; Q5 needs two GPUs, and is in tests/cli/strays.rs."""

import pytest
from harness import MIB, SCRIPTS, VRAMSCOPE, document, entry, findings, mib, wait_for


def verdict(screen, job):
    screen.select(job.pid)
    return screen.line_with("╰").lstrip("╰ ")


def test_q1_it_is_cache(start, screen, measured):
    job = start(SCRIPTS / "q1_cache.py")
    job.read()
    # Until the job is seen to be at rest, it may be about to need its peak again.
    wait_for(lambda: "8.4 GiB is cache" in verdict(screen, job))
    measured(f'"{verdict(screen, job)}"')
    assert "is cache and only 12 MiB is live" in verdict(screen, job)
    assert document("empty-cache", job.pid)["results"][0]["returned"] == 8600 * MIB


def test_q2_three_lists_must_all_go(start, measured):
    job = start(SCRIPTS / "q2_schedulers.py")
    live = job.read()
    first = document("holders", job.pid)["holders"][0]
    assert first["paths"] == ["models", "optimizers", "schedulers[*].optimizer"]
    job.tell("models optimizers")
    assert job.read() == pytest.approx(live, rel=0.001)  # Only batch norm's statistics go.
    assert document("empty-cache", job.pid)["results"][0]["returned"] == 0
    assert document("holders", job.pid)["holders"][0]["paths"] == ["schedulers[*].optimizer"]
    job.tell("schedulers")
    freed = live - job.read()
    measured(f"{first['paths']}: said {mib(first['bytes'])}, freed {mib(freed)}")
    assert freed == pytest.approx(first["bytes"], rel=0.05)


def test_q2_a_model_with_its_optimizer_and_then_moved_to_the_cpu(puppet, measured):
    job = puppet()
    job("""
        import torchvision
        model = torchvision.models.resnet50().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(8, 3, 64, 64, device="cuda")).sum().backward()
        optimizer.step()
    """)
    report = document("holders", job.pid)
    share = report["named"] / (report["live"] - report["workspaces"])
    measured(
        f"named {mib(report['named'])} of {mib(report['live'])}, {mib(report['workspaces'])} of it workspaces: {share:.1%}"
    )
    assert share >= 0.95
    assert report["workspaces"] <= 70 * MIB

    live = job("model.cpu(); torch.cuda.memory_allocated()")
    first = document("holders", job.pid)["holders"][0]
    freed = live - job("del optimizer; torch.cuda.memory_allocated()")
    measured(f"after model.cpu(), {first['paths']}: said {mib(first['bytes'])}, freed {mib(freed)}")
    assert first["paths"] == ["optimizer"]
    assert freed == pytest.approx(first["bytes"], rel=0.05)


def test_q3_the_floor_rises_and_the_losses_hold_it(start, measured):
    job = start(SCRIPTS / "q3_stored_losses.py")
    (finding,) = wait_for(lambda: findings(job.pid, "doctor"), 120)
    measured(f'"{finding["evidence"]}"')
    assert (finding["kind"], finding["severity"]) == ("growing", "problem")
    assert finding["bytes_per_minute"] == pytest.approx(20 * MIB * 240, rel=0.25)

    live = job.step()
    first = document("holders", job.pid)["holders"][0]
    freed = live - job.step()
    measured(
        f"{first['paths']}: said {mib(first['bytes'])}, {mib(first['autograd'])} of it graphs; freed {mib(freed)}"
    )
    assert first["paths"] == ['search() local "losses"']
    assert first["autograd"] > 0.99 * first["bytes"]
    assert freed == pytest.approx(first["bytes"], rel=0.05)


def test_q6_a_job_can_empty_its_own_cache(start, measured):
    before, said, after = start(SCRIPTS / "q6_make_room.py", VRAMSCOPE).read()
    measured(f'"{said}"')
    assert (before, after) == (2048 * MIB, 0)


def test_q7_it_is_the_context(start, screen, measured):
    job = start(SCRIPTS / "q7_one_element.py")
    job.read()
    wait_for(lambda: "512 B is live" in verdict(screen, job))
    measured(f'"{verdict(screen, job)}"')
    assert "is other: the CUDA context and libraries, outside any cache" in verdict(screen, job)
    assert entry(job.pid)["memory"]["other"] > 200 * MIB
