"""`holders`, `tidy` and `%vramscope` in a real ipykernel, with tensors on the CPU."""

import os
import sys

from world import MIB, ROOT, VRAMSCOPE, run, within

sys.path.append(str(ROOT / "tests/leaks"))

# Each tensor notes the thread that frees it.
FIRST_CELL = """
import threading, torch, weakref
freed = []
def block(mib):
    tensor = torch.empty(mib << 20, dtype=torch.uint8)
    weakref.finalize(tensor, lambda: freed.append((mib, threading.current_thread().name)))
    return tensor
"""


def start(prefix=()):
    from notebook import Notebook

    del os.environ["PYTHONPYCACHEPREFIX"]
    path = f"{ROOT}/tests/jobs/libraries" + ("" if prefix else f":{ROOT}/assets/python")
    return Notebook(os.getcwd(), prefix, PYTHONPATH=path, PYTHONDONTWRITEBYTECODE="1")


@within("two-gpus")
def test_a_full_notebook_is_named_and_tidied_from_outside():
    from notebook import ROWS, fill, rows

    with start([VRAMSCOPE, "run", "--"]) as notebook:
        notebook.cell(FIRST_CELL + "import on_cpu; on_cpu.attach()")
        fill(notebook)
        assert rows(run(f"holders {notebook.pid} --json --timeout 120").json()) == ROWS
        run(f"tidy {notebook.pid} --timeout 120").fails(1, "nothing was dropped", "--yes")
        assert notebook.value("freed") == []

        result = run(f"tidy {notebook.pid} --yes --json --timeout 120").json()["results"][0]
        assert result["dropped"] == ["the traceback of cell 5", "Out[2]"]
        assert sorted(notebook.value("freed")) == [(size, "MainThread") for size in (1, 200, 300)]
        assert notebook.value("len(kept), _ is Out[3] is kept") == (40 * MIB, True)
        assert notebook.cell("1 / 0") == {"error": "division by zero"}
        assert "kept" in notebook.cell("%vramscope")["text/plain"]


@within("two-gpus")
def test_an_error_is_named_after_its_cell_and_not_after_the_shells_own_variable():
    with start([VRAMSCOPE, "run", "--"]) as notebook:
        notebook.cell(FIRST_CELL + "import on_cpu; on_cpu.attach()")
        notebook.cell("(lambda batch: 1 / 0)(block(300))")
        for later in ["x = 1", "%no_such_magic"]:
            notebook.cell(later)
            report = run(f"holders {notebook.pid} --json --timeout 120").json()
            assert "the traceback of cell 2" in report["holders"][0]["paths"][0], later


@within("two-gpus")
def test_the_import_is_all_that_the_magic_and_the_functions_need():
    from notebook import fill

    with start() as notebook:
        notebook.cell(FIRST_CELL + "import vramscope, in_ram; in_ram.register()")
        fill(notebook)
        shown = notebook.cell("%vramscope")
        assert (
            "  301 MiB  the traceback of cell 5" in shown["text/plain"]
            and "`vramscope.tidy()`" in shown["text/plain"]
        )
        assert "local &quot;batch&quot;" in shown["text/html"]
        assert notebook.value("vramscope.holders().holders[1].paths") == ["Out[2]"]
        assert "Would drop" in notebook.cell("%vramscope tidy --dry-run")["text/plain"]
        assert notebook.value("freed") == []

        # A `_` that the user has assigned is a variable like any other.
        notebook.cell("block(20)")
        notebook.cell("_ = [_]")
        assert "Dropped" in notebook.cell("%vramscope tidy")["text/plain"]
        assert sorted(size for size, _ in notebook.value("freed")) == [1, 200, 300]
        assert "usage" in notebook.cell("%vramscope tody")["error"]


@within("two-gpus")
def test_no_finaliser_runs_while_a_task_of_the_users_holds_its_lock():
    with start([VRAMSCOPE, "run", "--"]) as notebook:
        notebook.cell(FIRST_CELL + "import on_cpu; on_cpu.attach()")
        notebook.cell(
            "import asyncio; lock = threading.Lock()\n"
            "class Client:\n    def __del__(self): lock.acquire()\n"
            "async def work():\n    with lock: await asyncio.sleep(3600)\n"
            "def step(): client, batch = Client(), torch.empty(50 << 20, dtype=torch.uint8); 1 / 0\n"
            "task = asyncio.ensure_future(work())"
        )
        notebook.cell("step()")
        result = run(f"tidy {notebook.pid} --yes --json --timeout 120").json()["results"][0]
        assert result["dropped"] == ["the traceback of cell 3"] and notebook.value("lock.locked()")
