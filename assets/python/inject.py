"""The first Python that `vramscope attach` runs in a job, on a new thread and in a namespace of its own.

The monitor puts `FILES` in front of this, and reads `answer`. That is empty on success, and otherwise a letter for the
kind of refusal and then any details.

An `import` statement here would call the job's `__import__`, so the new thread is given `MODULES`, which is the job's
`sys.modules`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    FILES: "dict[str, str]" = {}
    MODULES: "dict[str, Any]" = {}

sys, os = MODULES["sys"], MODULES["os"]
_SERVICE, _WATCH = "vramscope.agent.service", "vramscope.agent.watch"
_EXITING, _NO_FRAMEWORK, _FORBIDDEN_BY, _FAILED = "E", "N", "F", "A"
_HEADROOM = 1 << 16


def _forbidden_by() -> "str | None":
    """The monitor has checked the variables that the job started with. These are the ones it has now."""
    if os.environ.get("VRAMSCOPE_ATTACH") == "0":
        return "VRAMSCOPE_ATTACH=0"
    if os.environ.get("PYTHON_DISABLE_REMOTE_DEBUG"):
        return "PYTHON_DISABLE_REMOTE_DEBUG"
    if {"disable-remote-debug", "disable_remote_debug"} & set(sys._xoptions):
        return "-X disable-remote-debug"
    return None


def _is_exiting() -> bool:
    """A script that has ended may still wait days for its threads, so that alone is not an exit."""
    threading = MODULES.get("threading")
    if threading is None:
        return False
    main = threading.main_thread()
    has_ended = getattr(threading, "_SHUTTING_DOWN", False) or getattr(main, "_is_stopped", False)
    return has_ended and all(thread.daemon or thread is main for thread in threading.enumerate())


def _can_start_threads() -> bool:
    is_strict = (3, 12, 0) <= sys.version_info[:3] < (3, 12, 3)
    return not (is_strict and getattr(MODULES.get("threading"), "_SHUTTING_DOWN", False))


def _has_framework() -> bool:
    listing: dict[str, Any] = {}
    exec(FILES["vramscope/frameworks/__init__.py"], listing)
    return any(name in MODULES for name in listing["FRAMEWORKS"])


def _refusal() -> "str | None":
    if setting := _forbidden_by():
        return _FORBIDDEN_BY + setting
    if _is_exiting():
        return _EXITING
    if not _can_start_threads():
        return _FAILED + "its script has ended, after which Python 3.12 before 3.12.3 allows no new thread"
    if not _has_framework():
        return _NO_FRAMEWORK
    if "vramscope" in MODULES and _WATCH not in MODULES:
        return _FAILED + "it has imported an older or another vramscope; restart it without that import"
    return None


def _count_of_new_objects() -> "Any":
    """The collector's own variable on a free-threaded build, where the monitor's code cannot find it.

    This runs in time, since a thread's first 512 objects are not counted there.
    """
    if "t" not in sys.abiflags or "ctypes" not in MODULES:
        return None
    ctypes = MODULES["ctypes"]
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    numbers = (ctypes.c_int * 4096).from_address(interpreter)[:]
    young, older = MODULES["gc"].get_threshold()[:2] if "gc" in MODULES else (2000, 10)
    # Each generation is an unused list head of four such numbers, a threshold and a count.
    head = [0] * 4
    places = [
        at
        for at in range(0, 4080, 2)
        if numbers[at + 4] == young
        and numbers[at : at + 4] + numbers[at + 6 : at + 11] == [*head, *head, older]
    ]
    return ctypes.c_int.from_address(interpreter + 4 * (places[0] + 5)) if len(places) == 1 else None


def _start_without_collections() -> str:
    """Until the agent's `collector` is loaded, only a lowered count keeps a collection off this thread."""
    count = _count_of_new_objects()
    if count is not None:
        before, count.value = count.value, -_HEADROOM
    try:
        return _start()
    finally:
        if count is not None and count.value < 0:
            count.value = before


def _start() -> str:
    loader: dict[str, Any] = {"__name__": "vramscope_loader", "MODULES": MODULES}
    exec(compile(FILES["loader.py"], "<vramscope>/loader.py", "exec"), loader)
    importer = loader["install"](FILES)
    # Two monitors may be here at once, and take turns.
    with importer.lock:
        importer.hold_exit_and_forks()
        service = importer.loaded(_SERVICE)
        if service is not None and service.is_started():
            return ""
        collector = importer.load("vramscope._runtime.collector")
        collector.pause()
        try:
            service, watch = importer.load(_SERVICE), importer.load(_WATCH)
            watch.watch_running_job()
            return "" if service.is_started() else _FAILED + watch.failure if watch.failure else _NO_FRAMEWORK
        finally:
            # Once the agent's thread runs, it alone says when collections go on.
            if service is None or not service.is_started():
                collector.resume()


try:
    answer = (_refusal() or _start_without_collections()).encode(errors="replace")
except BaseException as error:
    answer = f"{_FAILED}{type(error).__name__}: {error}".encode(errors="replace")
