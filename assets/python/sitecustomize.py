"""Attaches this interpreter to vramscope, then runs the environment's own `sitecustomize`.

`vramscope run` puts this directory on PYTHONPATH. Every Python under it starts here, however old,
so this file keeps to syntax that all of them parse.
"""

import os
import sys

if sys.version_info >= (3, 8) and os.environ.get("VRAMSCOPE_ATTACH") != "0":
    try:
        import vramscope

        vramscope.attach()
    except Exception as error:
        # A job must start whatever is wrong with its monitor.
        if "vramscope._runtime.log" in sys.modules:
            sys.modules["vramscope._runtime.log"].failure("attach", error)

# Import the module that this one hides, with every copy of this directory out of the way.
_this = sys.modules.pop("sitecustomize")
_hidden = [
    (_place, _entry)
    for _place, _entry in enumerate(sys.path)
    if _entry == os.path.dirname(__file__) or os.path.basename(_entry).startswith("vramscope-agent-")
]
for _place, _entry in reversed(_hidden):
    del sys.path[_place]
try:
    import sitecustomize  # noqa: F401
except ImportError as _error:
    if "sitecustomize" not in str(_error):
        raise
finally:
    for _place, _entry in _hidden:
        sys.path.insert(_place, _entry)
    sys.modules.setdefault("sitecustomize", _this)
