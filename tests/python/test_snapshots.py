"""What is read from a snapshot, against PyTorch's real allocator, which splits blocks as the stand-in never does.

`tests/wheels/record_snapshots.py` recorded the cases, over a stand-in CUDA runtime and not on a GPU.
"""

import copy
import json

import pytest
from vramscope.frameworks import registry
from vramscope.frameworks.base import Storage
from vramscope.frameworks.torch import snapshots
from vramscope.holders.memory import Memory
from world import ROOT

CASES = json.loads((ROOT / "tests/data/torch-snapshots.json").read_text())
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@each_case
def test_releasable_is_what_emptying_the_cache_returned(case):
    step, released = case["emptying"], set(map(tuple, case["released_pools"]))
    cached = sum(each["total_size"] for each in step["segments"]) - step["live"]
    assert 0 < step["returned"] < cached
    assert sum(snapshots.releasable(each, released) for each in step["segments"]) == step["returned"]


@each_case
def test_a_tidy_predicts_what_freeing_some_blocks_returned(case):
    step = case["freeing"]
    assert (
        sum(snapshots.gained_by_freeing(each, step["freed"]) for each in step["segments"]) == step["returned"]
    )
    assert step["returned"] > 0


@each_case
def test_an_address_is_placed_in_its_own_block_of_a_split_segment(case, monkeypatch):
    step = case["freeing"]
    assert any(len(each["blocks"]) > 2 for each in step["segments"])
    monkeypatch.setattr(snapshots, "take", lambda with_frames: copy.deepcopy(step["segments"]))
    monkeypatch.setattr(registry, "imported", dict)
    memory = Memory()
    memory.index({}, {})
    assert memory.live == memory.size_of(memory.blocks) == step["live"]
    # These are addresses that the allocator handed out.
    for address in step["freed"]:
        last = address + memory.sizes[address] - 1
        assert memory.block_of(Storage(address, 1, 1)) == memory.block_of(Storage(last, 1, 1)) == address
        assert memory.block_of(Storage(last, 2, 2)) is None
