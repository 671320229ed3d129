"""The first Python that `vramscope attach` runs in a job, on a new thread and in a namespace of its own.

The monitor puts `FILES` and `LOADER` in front of this, and reads `answer`, which is empty on success. The file
is short because a collection can start on this thread, and run the job's finalisers, until its first lines ran.
"""

import gc
import sys

FILES: "dict[str, str]"
LOADER: str

_enable = [gc.enable] if gc.isenabled() else []
try:
    # If it is off, another monitor's thread may be about to turn it on again.
    if _enable:
        gc.disable()
    _loader = type(sys)("_vramscope_loader")
    exec(compile(LOADER, "<vramscope>/loader.py", "exec"), vars(_loader))  # noqa: F821
    answer = _loader.load(FILES, _enable).encode(errors="replace")  # noqa: F821
except BaseException as error:
    answer = f"{type(error).__name__}: {error}".encode(errors="replace")
finally:
    if _enable:
        gc.enable()
