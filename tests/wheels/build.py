"""Builds what PyTorch's libraries need in order to run with no GPU.

`build.py CACHE` prints a directory under CACHE, which goes first in a job's LD_LIBRARY_PATH.
"""

import fcntl
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
DRIVER = HERE / "../standins/cuda.c"
LOOKUPS = HERE / "lookups.c"
RUNTIME = HERE / "cudart.c"
GUARD = HERE / "guard.cpp"
FLAGS = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-pthread"]


def compile_into(directory):
    def link(name, compiler, *inputs):
        subprocess.run([compiler, *FLAGS, f"-Wl,-soname,{name}", *inputs, "-o", directory / name], check=True)

    link("libcuda.so.1", "cc", DRIVER, LOOKUPS)
    link("libnvidia-ml.so.1", "cc", LOOKUPS)
    link("libguard.so", "c++", GUARD)
    for name in ["libcudart.so.12", "libcudart.so.13"]:
        # PyTorch asks for each symbol at a version that is named after the library.
        link(name, "cc", "-Wl,--default-symver", RUNTIME, directory / "libcuda.so.1", "-ldl")


def build(cache):
    sources = b"".join(path.read_bytes() for path in [Path(__file__), DRIVER, LOOKUPS, RUNTIME, GUARD])
    directory = cache / f"runtime-{hashlib.sha256(sources).hexdigest()[:16]}"
    cache.mkdir(parents=True, exist_ok=True)
    # The tests of several releases arrive here together.
    with open(cache / "runtime.lock", "w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            draft = Path(scratch, "draft")
            draft.mkdir()
            compile_into(draft)
            draft.rename(directory)
    return directory


if __name__ == "__main__":
    print(build(Path(sys.argv[1]).resolve()))
