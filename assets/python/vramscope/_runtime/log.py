"""The agent's debug log: the file that `VRAMSCOPE_LOG` names in the job's environment.

A failure of ours must never reach the job, so it is caught, and this is where it is told. The lines have the
form of the executable's. Every attached Python loads this at its start, so it imports only built-in modules.
"""

import posix
from time import CLOCK_REALTIME, clock_gettime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

_FLAGS = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT | posix.O_CLOEXEC | posix.O_NOCTTY | posix.O_NONBLOCK
_MOST_REMEMBERED, _MOST_CHARACTERS = 4096, 4000
_DROPPED_LINES = "_vramscope_lines"

# A failure that recurs at every reading is logged once.
_logged: "set[str]" = set()
try:
    # A relative name means the directory that the job started in, wherever it goes later.
    _directory = posix.getcwdb()
except OSError:
    _directory = b"."


def note(message: str) -> None:
    """Appends one line. The file is open only meanwhile, so the job's descriptors stay its own."""
    path = posix.environ.get(b"VRAMSCOPE_LOG")
    if not path:
        return
    text = "".join(each if each.isprintable() else "?" for each in message[:_MOST_CHARACTERS])
    line = f"{clock_gettime(CLOCK_REALTIME):.3f} [{posix.getpid()}] agent: {text}\n"
    try:
        descriptor = posix.open(path if path.startswith(b"/") else _directory + b"/" + path, _FLAGS, 0o600)
        try:
            if not posix.isatty(descriptor):
                posix.write(descriptor, line.encode())
        finally:
            posix.close(descriptor)
    except OSError:
        pass  # There is nowhere left to tell of it.


def failure(task: str, error: BaseException) -> None:
    """`task` completes "could not", as in "save the report"."""
    # Not `str(error)`, which could run the job's code.
    arguments = vars(BaseException)["args"].__get__(error)
    words = " ".join(str(each) for each in arguments if type(each) is str or type(each) is int)
    lines = vars(error).get(_DROPPED_LINES, "") + _lines(error.__traceback__)
    message = f"could not {task}: {type(error).__name__}: {words}{lines}"
    if message not in _logged:
        if len(_logged) >= _MOST_REMEMBERED:
            _logged.clear()
        _logged.add(message)
        note(message)


def drop_traceback(error: BaseException) -> None:
    """Lets go of the frames and objects that an error keeps alive. `failure` can still tell their lines."""
    vars(error)[_DROPPED_LINES] = _lines(error.__traceback__)
    error.__context__ = error.__cause__ = error.__traceback__ = None
    if type(error).__module__ == "builtins":
        error.args = tuple(each for each in error.args if type(each) is str or type(each) is int)
    if isinstance(error, AttributeError):
        error.obj = None


def _lines(entry: "TracebackType | None") -> str:
    """The innermost first."""
    lines = ""
    while entry is not None:
        code = entry.tb_frame.f_code
        lines = f"; in {code.co_name} at {code.co_filename}:{entry.tb_lineno}{lines}"
        entry = entry.tb_next
    return lines


class Attempt:
    """`with Attempt("save the report"):` logs an `Exception` in place of raising it."""

    def __init__(self, task: str) -> None:
        self._task = task

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: "BaseException | None", traceback: object) -> bool:
        if isinstance(error, Exception):
            failure(self._task, error)
        return isinstance(error, Exception)
