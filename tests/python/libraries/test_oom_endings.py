"""Whether an error counts as fatal under the real pytest, and through the real PyTorch's wrapper of exceptions."""

import importlib.util
from pathlib import Path

from world import PYTHON, VRAMSCOPE, Ran, run, within, write

# The stand-in PyTorch runs out of memory. This file of the real one needs nothing else of it until it is used.
UTILITIES = Path(importlib.util.find_spec("transformers").origin).parents[1] / "torch/_utils.py"


def is_fatal():
    (report,) = run("oom --json").json()["reports"]
    return report["fatal"]


@within("two-gpus")
def test_an_expected_failure_under_pytest_is_not_fatal():
    test = write(
        "test_large.py", "import pytest, torch\n@pytest.mark.xfail\ndef test_large(): torch.Tensor(1 << 40)"
    )
    ran = Ran(VRAMSCOPE, "run", "--", PYTHON, "-m", "pytest", test, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 xfailed" in ran.ok() and "vramscope" not in ran.err, ran.outcome
    assert not is_fatal()


@within("two-gpus")
def test_the_error_that_data_parallel_raises_again_is_fatal():
    script = f"""
import ast, sys, threading, traceback, torch
classes = [node for node in ast.parse(open({str(UTILITIES)!r}).read()).body if isinstance(node, ast.ClassDef)]
exec(compile(ast.Module([node for node in classes if node.name == "ExceptionWrapper"], []), "_utils.py", "exec"))
def replica():
    try: torch.Tensor(1 << 40)
    except Exception: results.append(ExceptionWrapper(where="in replica 0 on device 0"))
results = []
thread = threading.Thread(target=replica); thread.start(); thread.join()
results[0].reraise()
"""
    ran = Ran(VRAMSCOPE, "run", "--", PYTHON, write("train.py", script))
    assert "Caught OutOfMemoryError in replica 0" in ran.err and "Advice: " in ran.err, ran.outcome
    assert is_fatal()
