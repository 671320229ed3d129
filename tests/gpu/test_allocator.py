"""The Rust allocator's examples, on the real driver."""

import json
import lzma
import os
import shutil
import subprocess

import pytest
from harness import BUILT, ROOT

EXAMPLES = BUILT / "examples"
# Peak bytes that PyTorch's expandable segments reserve for each trace.
EXPANDABLE_PEAKS = {
    "resnet50-train": 6_236_930_048,
    "gpt2-varlen-train": 14_206_107_648,
    "bert-growing-train": 10_414_456_832,
}


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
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


def test_the_example_job_is_clean_under_compute_sanitizer():
    sanitizer = shutil.which("compute-sanitizer", path=os.environ["PATH"] + ":/usr/local/cuda/bin")
    assert sanitizer, "put the CUDA toolkit's compute-sanitizer on PATH"
    assert "ERROR SUMMARY: 0 errors" in output(sanitizer, "--error-exitcode", "1", EXAMPLES / "job")
