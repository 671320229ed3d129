"""An idle pool of two: joblib's, or the standard library's under the start method that is named.

A second argument is a title for the workers to take.
"""

import concurrent.futures
import multiprocessing
import sys

from worker import idle, report, task


def setproctitle(title):
    import setproctitle

    setproctitle.setproctitle(title)


if __name__ == "__main__":
    if sys.argv[1] == "joblib":
        import joblib

        joblib.Parallel(n_jobs=2)(joblib.delayed(task)() for _ in range(2))
    else:
        retitle = {"initializer": setproctitle, "initargs": sys.argv[2:]} if sys.argv[2:] else {}
        pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1]), **retitle)
        list(pool.map(task, range(2)))
    report("parent")
    idle()
