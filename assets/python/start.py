"""Installed by `vramscope hook install` as `_vramscope_start/__init__.py`.

From Python 3.15 on, `vramscope-hook.start` names this entry point. Python prints a traceback for
one that fails, so it stands apart from the hook and outlasts the loss of the hook's files.
"""


def start() -> None:
    try:
        __import__("_vramscope_hook")
    except Exception:
        pass  # A job must start whatever is wrong with its monitor.
