"""The test's own thread is the job's main thread, and a second thread plays the agent."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from vramscope._runtime import main_thread
from vramscope._runtime.work import RefusedError


@pytest.fixture
def ask():
    with ThreadPoolExecutor(1) as agent:
        yield lambda function, seconds=30: agent.submit(main_thread.run, function, seconds, time.sleep)


def work_until(future):
    while not future.done():
        time.sleep(0)
    return future


def test_the_function_runs_on_the_main_thread(ask):
    assert work_until(ask(threading.get_ident)).result() == threading.get_ident()


def test_its_error_goes_to_the_agent_and_not_to_the_job(ask):
    assert isinstance(work_until(ask(lambda: 1 / 0)).exception(), ZeroDivisionError)


def test_a_blocked_thread_serves_nothing_then_or_later_and_its_queue_does_not_fill():
    ran, outcomes, blocked = [], [], threading.Lock()

    def agent():
        # A call may be served before the main thread has blocked.
        while outcomes.count("not served") < 50:
            try:
                outcomes.append(main_thread.run(lambda: ran.append(1), 0.001, time.sleep))
            except main_thread.NotServedError:
                outcomes.append("not served")
        blocked.release()

    blocked.acquire()
    threading.Thread(target=agent).start()
    assert blocked.acquire(timeout=30)
    time.sleep(0)
    assert len(ran) == outcomes.count(None)


def raise_timeout(*_):
    raise TimeoutError


@pytest.mark.parametrize(
    ("handler", "raised"),
    [
        (signal.default_int_handler, KeyboardInterrupt),
        (raise_timeout, TimeoutError),
        (partial(raise_timeout, 1), TimeoutError),
    ],
)
def test_what_a_signal_raises_during_the_call_reaches_the_job(ask, handler, raised):
    futures, go = [], threading.Event()
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with ThreadPoolExecutor(1) as agent, pytest.raises(raised):
            function = partial(signal.raise_signal, signal.SIGUSR1)
            futures.append(agent.submit(lambda: go.wait() and main_thread.run(function, 30, time.sleep)))
            go.set()
            work_until(futures[0])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert isinstance(futures[0].exception(), RefusedError)
    assert work_until(ask(lambda: 7)).result() == 7


def test_a_held_thread_that_wakes_waits_for_the_agent():
    order, blocked = [], threading.Lock()

    def agent():
        with pytest.raises(main_thread.NotServedError):
            while True:
                main_thread.run(int, 0.05, time.sleep)
        with main_thread.held():
            blocked.release()
            time.sleep(0.1)
            order.append("agent")

    blocked.acquire()
    threading.Thread(target=agent).start()
    blocked.acquire()
    order.append("job")
    assert order == ["agent", "job"]
