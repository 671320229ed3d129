"""Runs each leak of the corpus in a process of its own, and judges the answer by applying the remedy.

    python judge.py cpu|cuda DIRECTORY [NAME ...]

writes NAME.json there for each. On a GPU the answer comes from `vramscope holders`, whose path is in
VRAMSCOPE_EXECUTABLE, and the truth from PyTorch's counter. On a CPU the answer comes from the same code on
another thread, told to count RAM, and the truth from malloc's counters.
"""

import ctypes
import gc
import inspect
import json
import os
import pathlib
import re
import subprocess
import sys
import textwrap
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20
ROOT = pathlib.Path(__file__).resolve().parents[2]
LEAKS = {}


def leak(paths, cause, kind=None, only_on=None):
    """The function's body runs as a script. It calls `look()`, and what follows that is the remedy.

    If more than the remedy follows, it calls `remedied()` in between.
    """

    def register(function):
        code = textwrap.dedent(inspect.getsource(function).partition("():\n")[2])
        LEAKS[function.__name__] = {
            "code": code,
            "paths": paths,
            "cause": cause,
            "kind": kind,
            "only_on": only_on,
        }

    return register


def corpus(device):
    import frameworks  # noqa: F401
    import plain  # noqa: F401
    import reported  # noqa: F401

    return {name: each for name, each in LEAKS.items() if each["only_on"] in (None, device)}


def check(expected, found):
    assert "error" not in found, found["error"]
    report, said = found["report"], json.dumps(found, indent=1, ensure_ascii=False)
    assert report["partial"] is None, said
    if expected["paths"]:
        first = report["holders"][0]
        # An ellipsis stands for a part that differs between releases of a library.
        patterns = [re.escape(path).replace("…", ".*") for path in sorted(expected["paths"])]
        assert len(patterns) == len(first["paths"]), said
        assert all(map(re.fullmatch, patterns, sorted(first["paths"]))), said
    else:
        # Any job that has multiplied matrices on a GPU has workspaces, which no remedy frees.
        notes = [note for note in report["notes"] if note["cause"] != "workspaces"]
        first = max(notes, key=lambda note: note["bytes"])
        assert all(row["bytes"] < first["bytes"] / 4 for row in report["holders"]), said
    assert first["cause"] == expected["cause"], said
    assert found["freed"] > 8 * MIB and abs(first["bytes"] - found["freed"]) <= 0.05 * found["freed"], said
    if expected["kind"]:
        assert max(first["by_kind"], key=first["by_kind"].get) == expected["kind"], said


def answers(device, directory, **environment):
    """Runs the whole corpus, and returns a function that gives the outcome of each leak."""
    subprocess.run(
        [sys.executable, "-B", __file__, device, directory],
        env={**os.environ, **environment},
        cwd=directory,
        check=True,
    )
    return lambda name: json.loads(pathlib.Path(directory, f"{name}.json").read_text())


class _Malloc(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split())


def live(device):
    if device == "cuda":
        cupy, jax = sys.modules.get("cupy"), sys.modules.get("jax")
        others = cupy.get_default_memory_pool().used_bytes() if cupy else 0
        others += jax.devices()[0].memory_stats()["bytes_in_use"] if jax else 0
        return sys.modules["torch"].cuda.memory_allocated() + others
    counters = ctypes.CFUNCTYPE(_Malloc)(("mallinfo2", ctypes.CDLL(None)))()
    return counters.mapped + counters.used


def ask(device):
    if device == "cuda":
        command = [os.environ["VRAMSCOPE_EXECUTABLE"], "holders", str(os.getpid()), "--json"]
        return json.loads(subprocess.check_output(command))
    import in_ram
    from vramscope.holders import report

    in_ram.register()
    with ThreadPoolExecutor(1) as agent:
        return agent.submit(report.explain, time.time() + 120, None, time.sleep).result()


def _run(code, device):
    import torch
    import vramscope

    found = {}

    def look(collect=True):
        if collect:
            gc.collect()
        gc.disable()
        found["report"] = ask(device)
        found["before"] = live(device)

    def remedied():
        gc.collect()
        found.setdefault("freed", found["before"] - live(device))

    def block(mib):
        return torch.zeros(int(mib * MIB) // 4, device=device)

    if device == "cuda":
        vramscope.attach()
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(torch=torch, nn=torch.nn, DEVICE=device, look=look, remedied=remedied, block=block)
    exec(compile(code, "script.py", "exec"), vars(script))
    remedied()
    return found


def main(device, directory, *names):
    sys.path.insert(0, str(ROOT / "assets/python"))
    sys.path.append(str(ROOT / "tests/jobs/libraries"))
    # Imported once, before the forks, as that takes far longer than any leak.
    import lightning  # noqa: F401
    import torch
    import torchmetrics.classification  # noqa: F401
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

    torch.set_num_threads(1)
    running = 0
    for name, each in corpus(device).items():
        if names and name not in names:
            continue
        if running == (12 if device == "cuda" else 1):
            os.wait()
            running -= 1
        running += 1
        if os.fork() == 0:
            try:
                found = _run(each["code"], device)
            except BaseException:
                found = {"error": traceback.format_exc()}
            path = pathlib.Path(directory, f"{name}.json")
            path.write_text(json.dumps(found))
            os._exit(0)
    for _ in range(running):
        os.wait()


if __name__ == "__main__":
    import judge

    judge.main(*sys.argv[1:])
