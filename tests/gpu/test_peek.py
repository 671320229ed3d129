"""The split of plain jobs, read from outside."""

import json
import statistics
import subprocess

import pytest
from harness import EXPANDABLE, SCRIPTS, VRAMSCOPE, entry

STAGES = {
    "before the first free": "kept = [block(700 * MIB)]",
    "after releasing it all": "del kept; torch.cuda.empty_cache()",
    "after frees": "kept = [block(size) for size in (1, 999, 3 * MIB + 1, 90 * MIB)]; block(900 * MIB)",
    "after resetting peaks": "torch.cuda.reset_peak_memory_stats()",
    "after resetting totals": "torch.cuda.reset_accumulated_memory_stats()",
    "after more work": "del kept[1]; kept.append(torch.ones(999, 999, device='cuda') @ torch.ones(999, 999, device='cuda'))",
}


@pytest.mark.parametrize("environment", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_a_quiet_plain_job_is_exact(puppet, measured, environment):
    job = puppet(attached=False, environment=environment)
    for stage, code in STAGES.items():
        job(code)
        live, held = job(
            "torch.cuda.synchronize(); torch.cuda.memory_allocated(), torch.cuda.memory_reserved()"
        )
        shown = entry(job.pid)
        assert (shown["source"], shown["memory"]["live"], shown["memory"]["cached"]) == (
            "peek",
            live,
            held - live,
        ), (stage, shown)
    assert shown["memory"]["releasable"] >= held - job(
        "torch.cuda.empty_cache(); torch.cuda.memory_reserved()"
    )
    measured(f"live and cached equal PyTorch's to the byte {', '.join(STAGES)}")


def test_the_async_backend_says_why_it_is_unknown(puppet):
    job = puppet(attached=False, environment={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    job("kept = block(MIB)")
    assert "cudaMallocAsync" in entry(job.pid)["unknown_reason"]


def test_no_sample_of_a_training_job_is_impossible(start, measured):
    job = start(SCRIPTS / "healthy.py", "resnet", attached=False)
    job.read()
    shown = []
    with subprocess.Popen([VRAMSCOPE, "--json", "--interval", "0.001"], stdout=subprocess.PIPE) as monitor:
        while len(shown) < 10_000:
            shown += [
                each["memory"]
                for each in json.loads(monitor.stdout.readline())["processes"]
                if each["pid"] == job.pid
            ]
    known = [memory for memory in shown if memory["live"] is not None]
    for memory in known:
        assert 0 < memory["live"] <= memory["peak_live"]
        assert memory["live"] + memory["cached"] + memory["other"] == memory["used"]
        assert memory["releasable"] <= memory["cached"]
        assert (memory["live"] + memory["cached"]) % (2 << 20) == memory["live"] % 512 == 0
    distinct = len({memory["live"] for memory in known})
    measured(
        f"10,000 samples: none impossible, {len(shown) - len(known)} unknown, {distinct} distinct values of live"
    )
    assert len(known) >= 9_900 and distinct > 50


def test_peeking_leaves_step_time_unchanged(puppet, measured):
    job = puppet(attached=False)
    job("""
        import statistics, time, torchvision
        model, batch = torchvision.models.resnet50().cuda(), torch.randn(32, 3, 224, 224, device="cuda")
        def step():
            started = time.perf_counter()
            model(batch).sum().backward()
            torch.cuda.synchronize()
            return time.perf_counter() - started
        [step() for _ in range(10)]
    """)
    times = {"--no-peek": [], "--readonly": []}
    for flag in list(times) * 8:
        with subprocess.Popen(
            [VRAMSCOPE, "--json", "--interval", "0.05", flag], stdout=subprocess.DEVNULL
        ) as monitor:
            times[flag].append(job("statistics.median(step() for _ in range(25))") * 1000)
            monitor.terminate()
    without, peeked = (statistics.median(each) for each in times.values())
    noise = statistics.stdev(times["--no-peek"])
    measured(f"step {without:.2f} ms with --no-peek (deviation {noise:.2f}), {peeked:.2f} ms peeked at 20 Hz")
    assert peeked <= without + max(3 * noise, 0.01 * without)
