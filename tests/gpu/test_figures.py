"""vramscope's figures against the driver's and PyTorch's own."""

import contextlib
import os
import pathlib

import pytest
from harness import EXPANDABLE, document, entry, smi_used, wait_for


@pytest.mark.parametrize("environment", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_a_quiet_job_is_exact(puppet, measured, environment):
    job = puppet(environment=environment)
    live, held = job("""
        kept = [block(size) for size in (1, 999, 3 * MIB + 1, 700 * MIB)]
        product = torch.ones(999, 999, device="cuda") @ torch.ones(999, 999, device="cuda")
        block(900 * MIB)
        torch.cuda.synchronize()
        [torch.cuda.memory_stats()[f"{name}_bytes.all.current"] for name in ("allocated", "reserved")]
    """)
    shown, used = entry(job.pid), smi_used()[job.pid]
    memory = shown["memory"]
    measured(
        f"used {memory['used']} (nvidia-smi {used}), live {memory['live']} ({live}), cached {memory['cached']} ({held - live})"
    )
    assert (shown["source"], shown["attached"]) == ("agent", True)
    assert (memory["used"], memory["live"], memory["cached"]) == (used, live, held - live)
    assert memory["other"] == used - held


def test_the_monitor_is_never_listed(puppet, screen, measured):
    job = puppet()
    job("block(MIB)")
    screen.select(job.pid)
    screen.press("E")
    screen.line_with(f"{job.pid} would return")
    screen.press("y")
    screen.line_with("returned")
    listed = smi_used()
    measured(f"the monitor is {screen.pid}; nvidia-smi lists {sorted(listed)}")
    assert job.pid in listed
    assert screen.pid not in listed
    with open(f"/proc/{screen.pid}/maps") as maps:
        assert "libnvidia-ml" in maps.read()


def heartbeats(pid):
    """How often the job's agent has published. A job with no context has no row that would say."""
    for descriptor in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:vramscope " in os.readlink(descriptor):
                return int.from_bytes(descriptor.read_bytes()[4112:4120], "little")
    return 0


def test_attaching_creates_no_context(puppet):
    job = puppet()
    job("torch.cuda.init()")
    wait_for(lambda: heartbeats(job.pid) > 3)
    assert job.pid not in smi_used()
    assert job.pid not in [process["pid"] for process in document()["processes"]]
