"""`python -m vramscope`: runs the executable that was installed with this package, on PATH or not."""

import os
import signal
import sys

from .executable import installed


def _main() -> None:
    executable = installed()
    if executable is None:
        sys.exit("vramscope: this copy of the package came without the executable; run `vramscope` itself")
    # Python ignores these, and a job under `vramscope run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(executable, ["vramscope", *sys.argv[1:]])


if __name__ == "__main__":
    _main()
