"""Gives back to the system the host memory that a large piece of work has used and freed."""

import ctypes

# Only glibc has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", int)
# Python keeps this many freed tuples of each length for reuse.
_SPARE_TUPLES, _USUAL_LENGTHS = 2000, range(1, 6)


def trim() -> None:
    for length in _USUAL_LENGTHS:
        # Each spare tuple keeps a whole arena of 1 MiB. New ones, which lie together, take their places.
        scattered, together = ([(number,) * length for number in range(_SPARE_TUPLES)] for _ in range(2))
        together.clear()
        scattered.clear()
    _malloc_trim(0)
