"""Runs the script that it is given. Until SIGUSR1, each injected thread finds that it may go no further."""

import os
import runpy
import signal
import sys

os.environ["VRAMSCOPE_ATTACH"] = "0"
signal.signal(signal.SIGUSR1, lambda *_: os.environ.pop("VRAMSCOPE_ATTACH"))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
