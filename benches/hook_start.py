"""Measures what the hook adds to Python's start, in a venv of its own. Fails above 1 ms.

Usage: python benches/hook_start.py [path/to/vramscope]
"""

import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import venv

PAIRS = 300
LIMIT_MS = 1.0
ROOT = pathlib.Path(__file__).resolve().parents[1]
VRAMSCOPE = sys.argv[1] if len(sys.argv) > 1 else ROOT / "target" / "release" / "vramscope"


def start_ms(python: str) -> float:
    started = time.perf_counter()
    subprocess.run([python, "-c", "pass"], check=True, env={})
    return (time.perf_counter() - started) * 1000


with tempfile.TemporaryDirectory() as directory:
    for name in ("bare", "hook"):
        venv.create(f"{directory}/{name}", symlinks=True)
    bare, hooked = f"{directory}/bare/bin/python", f"{directory}/hook/bin/python"
    subprocess.run([VRAMSCOPE, "hook", "install", "--python", hooked], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([hooked, "-c", "import sys; sys.modules['_vramscope_hook']"], check=True, env={})
    # In pairs, so that a change in the machine's load falls on both.
    pairs = [(start_ms(bare), start_ms(hooked)) for _ in range(PAIRS)]

base = statistics.median(without for without, _ in pairs)
added = statistics.median(with_hook - without for without, with_hook in pairs)
print(f"Python {sys.version.split()[0]} starts in {base:.2f} ms; the hook adds {added:.2f} ms")
sys.exit(added >= LIMIT_MS)
