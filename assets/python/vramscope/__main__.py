"""`python -m vramscope`: runs the executable that was installed with this package, on PATH or not."""

import os
import signal
import sys
from importlib import metadata
from typing import Iterator


def _candidates() -> Iterator[str]:
    # Under `vramscope run` this file is the agent's copy, and the installed package is further along.
    for installed in metadata.distributions(name="vramscope"):
        yield from (str(file.locate()) for file in installed.files or () if file.name == "vramscope")
        # `pip install --target` records a place that it does not use.
        yield str(installed.locate_file("bin/vramscope"))


def _main() -> None:
    executable = next(filter(os.path.isfile, _candidates()), None)
    if executable is None:
        sys.exit("vramscope: this copy of the package came without the executable; run `vramscope` itself")
    # Python ignores these, and a job under `vramscope run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(executable, ["vramscope", *sys.argv[1:]])


if __name__ == "__main__":
    _main()
