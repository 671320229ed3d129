"""Records `tests/data/torch-snapshots.json`, from PyTorch's real CUDA allocator over the stand-in runtime.

    python tests/wheels/record_snapshots.py target/wheels >tests/data/torch-snapshots.json

No GPU is involved: the splitting of blocks and what `emptyCache` returns are PyTorch's own, and the addresses are the
stand-in's. The segments are read from the C++ `snapshot()`, and given the keys that `memory_snapshot()` gives them.
"""

import ctypes
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import build
import fetch
from real_allocator import Allocator

HERE = Path(__file__).resolve().parent
# The layouts are those of this release's `SegmentInfo` and `BlockInfo`.
RELEASE = "2.8.0"
SEGMENT, BLOCK = struct.Struct("b6Q2?2Q3Q2Q"), struct.Struct("2Qi2?2Q")
MIB = 1 << 20
POOL = (1, 0)
# Each has its allocator's settings, and what becomes of a private pool.
CASES = {
    "split blocks": ("", None),
    "expandable segments": ("expandable_segments:True", None),
    "a private pool that is in use": ("", "kept"),
    "a private pool that was released": ("", "released"),
}


def _vector(layout, begin, end):
    return layout.iter_unpack(ctypes.string_at(begin, end - begin))


def _block(size, requested, _, is_allocated, is_active, *__):
    state = "active_allocated" if is_allocated else "active_pending_free" if is_active else "inactive"
    return {"size": size, "requested_size": requested, "state": state}


def _segment(device, address, total, _, allocated, __, stream, is_large, is_expandable, *rest):
    return {
        "device": device,
        "address": address,
        "total_size": total,
        "allocated_size": allocated,
        "stream": stream,
        "segment_type": "large" if is_large else "small",
        "is_expandable": is_expandable,
        "segment_pool_id": rest[:2],
        "blocks": [_block(*block) for block in _vector(BLOCK, *rest[2:4])],
    }


class Recorder(Allocator):
    def direct(self, method, *arguments):
        """For the methods that have more arguments than `guarded` takes."""
        (offset,) = {
            at
            for name, at in self._symbols.items()
            if name.startswith(self._prefix(method)) and "." not in name
        }
        ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * len(arguments))(self._base + offset)(*arguments)

    def step(self, to_free):
        """A snapshot, and what emptying the cache returned once these blocks had been freed."""
        info = (ctypes.c_size_t * 64)()
        self.direct("snapshot", ctypes.addressof(info), self.address, 0, 0)
        segments, before = [_segment(*each) for each in _vector(SEGMENT, *info[:2])], self.stats(0)
        self.free(*to_free)
        self.empty_cache()
        returned = before["reserved_bytes"] - self.stats(0)["reserved_bytes"]
        return {
            "segments": segments,
            "live": before["allocated_bytes"],
            "freed": to_free,
            "returned": returned,
        }


def _churn(cache, choose):
    """Allocates and frees small, medium and large blocks in turn. Returns those that are still live."""
    live = []
    for _ in range(3):
        live += [cache.alloc(choose.randrange(1, limit)) for limit in (MIB, 9 * MIB, 90 * MIB) * 4]
        choose.shuffle(live)
        cache.free(*live[5:])
        del live[5:]
    return live


def _record(release, pool):
    cache, choose = Recorder(release), random.Random(1)
    cache.set_device(0)
    live = _churn(cache, choose)
    if pool:
        every_stream = ctypes.CFUNCTYPE(ctypes.c_size_t)(("every_stream", ctypes.CDLL(None)))
        cache.direct("beginAllocateToPool", cache.address, 0, *POOL, every_stream())
        _churn(cache, choose)
        cache.direct("endAllocateToPool", cache.address, 0, *POOL)
    if pool == "released":
        cache.direct("releasePool", cache.address, 0, *POOL)
    return {
        "released_pools": [POOL] * (pool == "released"),
        "emptying": cache.step([]),
        "freeing": cache.step(live[:3]),
    }


def main(wheels):
    release, runtime = fetch.fetch(RELEASE, wheels), build.build(wheels)
    cases = []
    with tempfile.TemporaryDirectory() as directory:
        support = f"{directory}/libsupport.so"
        subprocess.run(["c++", *build.FLAGS, HERE / "snapshot_support.cpp", "-o", support], check=True)
        shutil.copy(HERE.parent / "scenarios/two-gpus.txt", f"{directory}/scenario")
        libraries = {
            "LD_PRELOAD": support,
            "LD_LIBRARY_PATH": f"{runtime}:{release}",
            "STANDIN_DIR": directory,
        }
        for name, (settings, pool) in CASES.items():
            # The allocator reads its settings once, so each case has a process of its own.
            environment = {**os.environ, **libraries, "PYTORCH_CUDA_ALLOC_CONF": settings}
            found = subprocess.check_output(
                [sys.executable, "-B", __file__, release, pool or ""], env=environment
            )
            cases.append(
                json.dumps({"name": name, "torch": RELEASE, **json.loads(found)}, separators=(",", ":"))
            )
    print("[", ",\n".join(cases), "]", sep="\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]).resolve())
    else:
        print(json.dumps(_record(*sys.argv[1:])))
