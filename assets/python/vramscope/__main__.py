"""`python -m vramscope`: runs the executable that was installed with this package, on PATH or not."""

import os
import signal
import sys
from importlib import metadata


def _main() -> None:
    site = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for installed in metadata.distributions(name="vramscope", path=[site]):
        for file in installed.files or ():
            if file.name == "vramscope" and os.path.isfile(file.locate()):
                # Python ignores these, and a job under `vramscope run` would inherit that.
                for number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(number, signal.SIG_DFL)
                os.execv(file.locate(), ["vramscope", *sys.argv[1:]])
    sys.exit("vramscope: this copy of the package came without the executable; run `vramscope` itself")


if __name__ == "__main__":
    _main()
