"""The Rust allocator's examples, on the real driver."""

import importlib.util
import json
import lzma
import os
import pathlib
import shutil
import subprocess

import pytest
from harness import BUILT, MIB, ROOT, Job, document, entry, mib, smi_used, wait_for

EXAMPLES = BUILT / "examples"
# Peak bytes that PyTorch's expandable segments reserve for each trace.
EXPANDABLE_PEAKS = {
    "resnet50-train": 6_236_930_048,
    "gpt2-varlen-train": 14_206_107_648,
    "bert-growing-train": 10_414_456_832,
}
# PyTorch's wheels bring cuBLAS.
WHEELS = pathlib.Path(importlib.util.find_spec("torch").origin).parents[1]
LIBRARIES = [
    *map(str, WHEELS.glob("nvidia/*/lib")),
    "/usr/local/cuda/lib64",
    os.environ.get("LD_LIBRARY_PATH"),
]


def output(*command):
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, LIBRARIES))}
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


def figures(name, *arguments):
    return [json.loads(line) for line in output(EXAMPLES / name, *arguments).splitlines()]


def test_patterns_survive_threads_streams_and_emptying():
    (result,) = figures("stress")
    assert result["returned"] > 0
    assert result["held_at_end"] == 0


@pytest.mark.parametrize("name", EXPANDABLE_PEAKS)
def test_a_trace_reserves_no_more_than_expandable_segments(name, tmp_path):
    trace = tmp_path / name
    trace.write_bytes(lzma.decompress((ROOT / "tests" / "traces" / f"{name}.txt.xz").read_bytes()))
    (real,) = figures("replay", "--gpu", trace)
    assert [real] == figures("replay", trace)
    assert real["peak_reserved"] <= EXPANDABLE_PEAKS[name]
    assert name != "resnet50-train" or real["driver_calls_last_quarter"] == 0


def test_a_fragmented_cache_is_nearly_all_returned():
    cases = {line["case"]: line for line in figures("speed")}
    assert cases["returned"]["share"] > 0.98


@pytest.mark.parametrize("name", ["job", "cublas", "stress"])
def test_an_example_is_clean_under_compute_sanitizer(name):
    sanitizer = shutil.which("compute-sanitizer", path=os.environ["PATH"] + ":/usr/local/cuda/bin")
    assert sanitizer, "put the CUDA toolkit's compute-sanitizer on PATH"
    assert "ERROR SUMMARY: 0 errors" in output(sanitizer, "--error-exitcode", "1", EXAMPLES / name)


def test_cublas_fits_a_model_on_views_across_two_streams(measured):
    (result,) = figures("cublas")
    measured(str(result))
    assert result["largest_error"] < 1e-4


@pytest.fixture
def plain(start):
    """Gives commands to a cudarc program that has called `attach_driver_pool`, and returns its figures."""
    job = start(Job([EXAMPLES / "pool_puppet"], {}))

    def plain(line):
        job.tell(line)
        return job.read()

    plain.job, plain.pid = job, job.pid
    return plain


def empty_cache(pid):
    (result,) = document("empty-cache", pid)["results"]
    return result


def test_a_plain_cudarc_program_shows_its_pool_and_returns_what_was_predicted(plain, measured):
    own = plain("keep alloc=256 alloc=1024 free=1 sync")
    assert own == {"live": 256 * MIB, "cached": 1024 * MIB}
    wait_for(lambda: own.items() <= (entry(plain.pid) or {}).get("memory", {}).items(), 10)
    before = smi_used()[plain.pid]
    result = empty_cache(plain.pid)
    fell = before - smi_used()[plain.pid]
    measured(
        f"predicted {mib(result['predicted'])}, returned {mib(result['returned'])}, driver fell {mib(fell)}"
    )
    assert result["predicted"] == result["returned"] == 1024 * MIB
    assert abs(fell - result["returned"]) <= 2 * MIB
    assert plain("check") == {"live": 256 * MIB, "cached": 0}
    plain.job.process.stdin.close()
    assert plain.job.process.wait() == 0


@pytest.mark.parametrize(
    "line",
    ["keep " + "alloc=5 " * 64 + "free=1 " * 30 + "free=9 " * 20 + "sync", "alloc=8 sync alloc=512 free=1"],
    ids=["fragmented", "unsynchronised"],
)
def test_the_prediction_for_the_drivers_pool_is_a_bound(plain, measured, line):
    own = plain(line)
    result = empty_cache(plain.pid)
    measured(
        f"cached {mib(own['cached'])}, predicted {mib(result['predicted'])}, returned {mib(result['returned'])}"
    )
    assert result["returned"] <= result["predicted"] <= own["cached"]
    assert plain("check")["live"] == own["live"]


def test_trimming_spares_a_capture_and_a_context_that_is_made_again(plain, measured):
    plain("keep alloc=32 alloc=512 free=1 sync capture")
    measured(f"during a capture: returned {mib(empty_cache(plain.pid)['returned'])}")
    plain("end check")
    own = plain("restart keep alloc=32 alloc=64 free=1 sync")
    assert empty_cache(plain.pid)["returned"] == own["cached"] >= 64 * MIB
    assert plain("check") == {"live": 32 * MIB, "cached": 0}


def test_a_candle_program_shows_its_tensors_as_live_and_returns_its_cache(start):
    job = start(Job([os.environ.get("VRAMSCOPE_CANDLE", ROOT / "target/candle/debug/candle-job")], {}))
    for stage, figures in enumerate([(64, 0), (320, 0), (64, 256)]):
        if stage:
            job.tell()
        assert job.process.stdout.readline()
        memory = entry(job.pid)["memory"]
        assert (memory["live"], memory["cached"]) == tuple(size * MIB for size in figures)
