"""The peak of a real job, from outside, over a whole run, and from inside. `benches/peak.py` has the accuracy."""

import json
import subprocess
import sys

import pytest
from harness import MIB, SCRIPTS, VRAMSCOPE, document, vramscope, wait_for


@pytest.mark.parametrize("attached", [True, False])
def test_a_running_job_gives_its_peak_and_trains_the_same(attached, start):
    job = start(SCRIPTS / "stepping.py", attached=attached)
    job.read()
    wait_for(lambda: vramscope("attach", job.pid, "--yes", code=None))
    # Its first steps import and set up.
    wait_for(lambda: document("peak", job.pid, "--seconds", 0.5)["steps"] > 3)
    profiles = [document("peak", job.pid) for _ in range(3)]
    report = job.step()
    alone = start(SCRIPTS / "stepping.py", len(report["losses"]), attached=False)
    alone.read()
    assert alone.read() == report
    for profile in profiles:
        assert (profile["peak"]["live"], profile["batch"]["size"]) == (report["peak"], 4096)
        assert all(row["name"] for row in profile["rows"] if row["bytes"] > MIB)


def run(*flags):
    command = [VRAMSCOPE, "run", *flags, "--", sys.executable, SCRIPTS / "stepping.py", "300"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_whole_run_is_profiled_and_gated(tmp_path, measured):
    ran = run("--profile", tmp_path / "run.json", "--max-peak", "100M")
    measured(ran.stderr)
    assert ran.returncode == 1 and "over --max-peak 100 MiB" in ran.stderr
    profile = document("peak", tmp_path / "run.json")
    assert profile["peak"]["live"] == json.loads(ran.stdout.splitlines()[1])["peak"]
    assert profile["batch"]["size"] == 4096 and profile["by_kind"]["unknown"] == 0


def test_a_block_leaves_the_counters_and_another_recording_alone(puppet, measured):
    job = puppet()
    job("""
        import vramscope
        block(900 * MIB); kept = block(40 * MIB)
        with vramscope.peak() as peak:
            (torch.ones(50 * MIB, device="cuda") * 2).sum()
    """)
    measured(job("str(peak)"))
    assert job("[peak.live // MIB, torch.cuda.max_memory_allocated() // MIB]") == [440, 900]
    job("torch.cuda.memory._record_memory_history(stacks='python'); block(MIB); None")
    vramscope("peak", job.pid, code=1)
    assert job("len(torch.cuda.memory._snapshot()['device_traces'][0])") >= 3


def test_a_memory_fraction_is_named_as_what_the_batch_must_fit(puppet):
    job = puppet()
    job("""
        torch.cuda.set_per_process_memory_fraction(0.02)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        def step():
            model(torch.ones(4096, 1024, device="cuda")).sum().backward(); optimizer.step(); optimizer.zero_grad()
        step()
    """)
    job.tell('"while True: step()"')
    assert wait_for(lambda: "fits its memory fraction" in vramscope("peak", job.pid, code=None))
