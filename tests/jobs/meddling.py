"""Ways in which a job could notice its agent, or upset it. Puppets import these."""

import contextlib
import cProfile
import gc
import pstats
import sys
import threading
import time
import traceback
from gc import get_threshold, set_threshold
from time import sleep
from unittest import mock

from antics import channel

_COMMONLY_PATCHED = """
    time.time time.monotonic time.perf_counter time.sleep os.read os.write os.fstat os.getpid os.pipe2
    os.open os.close os.fchmod os.ftruncate os.register_at_fork os.environ.get os.path.dirname builtins.open
    json.dumps json.JSONEncoder.encode select.poll select.select signal.pthread_sigmask fcntl.flock fcntl.fcntl
    struct.pack zlib.crc32 atexit.register gc.get_referents gc.get_objects gc.is_tracked sys._current_frames
    _thread.start_new_thread importlib.import_module
""".split()


def beats(count):
    """Returns once the agent has published that many more times."""
    memory = channel()

    def sequence():
        return int.from_bytes(memory[4112:4120], "little")

    first = sequence()
    while sequence() < first + count:
        sleep(0.01)


@contextlib.contextmanager
def mocked_library():
    """Yields a list of the mocks that get called. The puppet itself needs `json`, so leave before answering."""
    called = []
    with contextlib.ExitStack() as stack:
        for name in _COMMONLY_PATCHED:
            stack.enter_context(mock.patch(name, lambda *_, name=name, **__: called.append(name)))
        called.clear()
        yield called


def announce_and_wait():
    """Answers the test early, and waits for its next line."""
    print("{}", flush=True)
    sys.stdin.readline()


class Tuner:
    """A thread that keeps tripling the collector's thresholds and restoring them, and makes garbage."""

    def __init__(self):
        self.own, self.seen, self.finalised_on = get_threshold(), set(), set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._tune)
        sys.setswitchinterval(1e-4)
        self._thread.start()

    def _tune(self):
        finalised_on = self.finalised_on

        class Cycle:
            def __del__(self):
                finalised_on.add(threading.get_ident())

        while not self._stop.is_set():
            saved = get_threshold()
            self.seen |= {saved, gc.get_threshold()}
            with contextlib.suppress(OverflowError):
                set_threshold(*(3 * each for each in saved))
            gc.set_threshold(*saved)
            cycle = Cycle()
            cycle.me = cycle

    def stop(self):
        """What it saw that was not its own, and whether its garbage was collected, on its own threads alone."""
        self._stop.set()
        self._thread.join()
        own_threads = {self._thread.ident, threading.get_ident()}
        return [list(self.seen - {self.own}), bool(self.finalised_on) and self.finalised_on <= own_threads]


def agent_is_in(function):
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_name == function for stack in stacks for frame, _ in stack)


def wait_for_the_first_look():
    """Returns between the two looks of a request for growth."""
    for is_looking in (True, False):
        while agent_is_in("scanned") != is_looking:
            sleep(0.005)


def hold_up_walks():
    """Keeps every walk waiting for as long as its time allows, with a thread that is for ever in a backward pass."""
    names = {}
    exec(
        compile("def backward(entered, wait): entered.set(); wait(3600)", "/torch/autograd/graph.py", "exec"),
        names,
    )
    entered = threading.Event()
    threading.Thread(target=names["backward"], args=(entered, time.sleep), daemon=True).start()
    entered.wait()


def profiled(work):
    """The files and names of the functions that cProfile lists for `work`."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return [[file, name] for file, _, name in pstats.Stats(profile).stats]


def monitored_threads(work):
    """How many threads a coverage tool hears from during `work`."""
    monitoring, threads = sys.monitoring, set()
    events = (monitoring.events.PY_START, monitoring.events.LINE)
    monitoring.use_tool_id(monitoring.COVERAGE_ID, "coverage")
    for event in events:
        monitoring.register_callback(
            monitoring.COVERAGE_ID, event, lambda *_: threads.add(threading.get_ident())
        )
    monitoring.set_events(monitoring.COVERAGE_ID, sum(events))
    work()
    monitoring.set_events(monitoring.COVERAGE_ID, 0)
    return len(threads)
