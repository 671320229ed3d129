"""`portable/` runs on any Python, over the stand-ins. `libraries/` needs those of `scripts/make-pythons`."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]

# Bytecode beside the sources would make Cargo rebuild the executable that embeds them.
sys.dont_write_bytecode = True
sys.path[:0] = [str(ROOT / "assets/python"), str(ROOT / "tests/python")]
sys.path.append(str(ROOT / "tests/jobs/libraries"))


@pytest.fixture(scope="session", autouse=True)
def executable():
    """The executable embeds the agent, so a stale one would test the wrong code."""
    if "VRAMSCOPE_EXECUTABLE" not in os.environ:
        subprocess.run(["cargo", "test", "--quiet", "--no-run", "--test", "cli"], cwd=ROOT, check=True)


@pytest.fixture
def torch_in_ram():
    """For a scan of pytest's own process."""
    import in_ram

    in_ram.register()
