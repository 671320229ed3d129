"""Finds the vramscope executable that goes with this copy of the package."""

from __future__ import annotations

import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import Iterator


def installed() -> str | None:
    """The one that pip installed, on PATH or not."""
    return next(filter(os.path.isfile, _candidates()), None)


def find() -> str | None:
    # `vramscope run` and `python-path` leave their own path beside the copy that they unpack.
    note = Path(__file__).parents[1] / "executable"
    unpacker = shutil.which(note.read_text()) if note.is_file() else None
    return unpacker or installed() or shutil.which("vramscope")


def _candidates() -> Iterator[str]:
    # Under `vramscope run` this file is the agent's copy, and the installed package is further along.
    for each in metadata.distributions(name="vramscope"):
        yield from (str(file.locate()) for file in each.files or () if file.name == "vramscope")
        # `pip install --target` records a place that it does not use.
        yield str(each.locate_file("bin/vramscope"))
