"""The exporter's figures against PyTorch's and nvidia-smi's."""

import re
import subprocess
import urllib.request

import pytest
from harness import MIB, VRAMSCOPE, mib, smi_used, wait_for


@pytest.fixture
def exporter():
    process = subprocess.Popen(
        [VRAMSCOPE, "serve", "--listen", "127.0.0.1:0"], stderr=subprocess.PIPE, text=True
    )
    url, opener = (
        process.stderr.readline().split()[-1],
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )

    def series(label):
        page = opener.open(url).read().decode()
        found = re.findall(r"^vramscope_(\w+)\{.*" + label + r".*\} (\S+)$", page, re.MULTILINE)
        return {name: float(value) for name, value in found}

    yield process.pid, series
    process.kill()
    process.wait()


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "plain"])
def test_a_jobs_series_are_exact_and_go_with_it(puppet, exporter, measured, attached):
    job, (pid, series) = puppet(attached=attached), exporter
    live, held, ooms = job("""
        kept = block(100 * MIB); block(300 * MIB)
        try:
            block(1 << 40)
        except torch.cuda.OutOfMemoryError:
            block(200 * MIB)
        torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), torch.cuda.memory_stats()["num_ooms"]
    """)
    used = smi_used()[job.pid]
    expected = {
        "used": used,
        "live": live,
        "cached": held - live,
        "releasable": 200 * MIB,
        "other": used - held,
    }
    expected = {
        "process_ooms_total": ooms,
        **{f"process_memory_{word}_bytes": size for word, size in expected.items()},
    }
    wait_for(lambda: expected.items() <= series(f'pid="{job.pid}"').items())
    measured(
        f"used {mib(used)}, live {mib(live)}, cached {mib(held - live)}, {ooms} out-of-memory error: all equal"
    )

    gpu = series('gpu="0"')
    assert gpu["gpu_up"] == ooms == 1
    assert 0 < gpu["gpu_temperature_celsius"] < 110 and 0 < gpu["gpu_power_watts"] < 2_000
    assert pid not in smi_used()
    job.end()
    wait_for(lambda: not series(f'pid="{job.pid}"'))
