"""The cases of `tests/ooms` that run on the CPU, at 1/64 of their size: the culprit, the first remedy and the batch."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from vramscope.oom import verdict
from world import ROOT, VRAMSCOPE

sys.path.append(str(ROOT / "tests/ooms"))
import corpus
import follow

CASES = {name: case for name, case in corpus.ALL.items() if case.on_cpu and case.culprits}


@pytest.fixture(scope="module")
def results():
    machine = follow.Machine("cpu", VRAMSCOPE)
    with contextlib.closing(machine), ThreadPoolExecutor(2) as threads:
        yield {name: threads.submit(follow.judge, machine, case) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_makes_the_job_finish(name, results):
    result = results[name].result()
    assert not result["faults"], (follow.line(result), result["first"]["printed"])
    summary = result["first"]["printed"].rpartition("\nvramscope: ")[2]
    assert len(summary.splitlines()) <= 19, summary


def report_of(name, results):
    return results[name].result()["first"]["report"]


def test_no_advice_rests_on_what_a_model_lacks(results):
    assert report_of("one_block_refines_its_result_twelve_times", results)["step"]["attention"] is None
    fixed_side = report_of("two_towers_that_run_in_the_other_order", results)
    assert fixed_side["step"]["model"]["has_fixed_side"]


def test_the_batch_is_found_though_no_variable_has_the_inputs(results):
    report = report_of("only_the_graph_has_the_inputs_in_the_backward_pass", results)
    assert (report["phase"], report["batch"]["shape"], report["batch"]["setting"]) == (
        "backward",
        [24, 64],
        "batch_size",
    )


def test_a_model_with_batch_norm_is_never_told_a_batch_of_one(results):
    report, advised = report_of("sgd_with_a_large_batch", results), set()
    for limit in range(2 << 20, 12 << 20, 1 << 18):
        remedies = verdict.judge({**report, "memory": {**report["memory"], "limit": limit}})["remedies"]
        advised.update(each["changes"]["batch"] for each in remedies if "batch" in each["changes"])
    assert min(advised) == 2
