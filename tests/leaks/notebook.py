"""A real ipykernel to run cells in, over sockets in a directory of its own."""

import ast
import os
import sys

from jupyter_client import KernelManager


class Notebook:
    def __init__(self, directory, prefix=(), **environment):
        """`prefix` goes before the kernel's command, as `vramscope run --` does."""
        self._manager = KernelManager(
            transport="ipc", ip=f"{directory}/kernel", connection_file=f"{directory}/kernel.json"
        )
        self._manager.kernel_spec.argv = [
            *prefix,
            sys.executable,
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
        ]
        self._manager.start_kernel(env={**os.environ, "IPYTHONDIR": str(directory), **environment})
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        self.pid = self.value("__import__('os').getpid()")

    def cell(self, code):
        """Runs the next cell, and returns what it shows, by media type. An error is under `error`."""
        shown = {}

        def note(message):
            shown.update(message["content"].get("data", {}))

        reply = self._client.execute_interactive(code, output_hook=note, timeout=180)["content"]
        return {**shown, "error": reply["evalue"]} if reply["status"] == "error" else shown

    def value(self, expression):
        """Evaluates it without counting as a cell."""
        reply = self._client.execute_interactive(
            "", silent=True, user_expressions={"it": f"repr(({expression}))"}, timeout=180
        )
        found = reply["content"]["user_expressions"]["it"]
        assert found["status"] == "ok", found
        return ast.literal_eval(ast.literal_eval(found["data"]["text/plain"]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


FAILING = """
def step():
    small, batch = block(1), block(300)
    raise RuntimeError("out of memory")
"""


def fill(notebook):
    """After a first cell that defines `block`, leaves 200 MiB in an output, 300 in a traceback and 40 in `kept`."""
    notebook.cell("x = block(200); x")
    notebook.cell("del x; kept = block(40); kept")
    notebook.cell(FAILING)
    assert notebook.cell("step()") == {"error": "out of memory"}


ROWS = [
    (301, ['the traceback of cell 5 → step() local "batch"'], "traceback"),
    (200, ["Out[2]"], "output"),
    (40, ["kept", "Out[3]"], "output"),
]


def rows(report):
    return [
        (row["bytes"] >> 20, row["paths"], row["cause"]) for row in report["holders"] if row["bytes"] >> 20
    ]
