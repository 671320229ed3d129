"""What the agent needs from a framework."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class RefusedError(Exception):
    """A request cannot be served safely. The message is shown to the person who asked."""


class Pool(NamedTuple):
    """One allocator's figures on one device, in bytes. `docs/channel.md` defines the fields."""

    device: bytes
    ordinal: int
    backend: str
    live: int
    cached: int
    releasable: int
    releasable_exact: bool
    can_release: bool
    expandable: bool = False
    peak_live: int = 0
    peak_held: int = 0
    retries: int = 0
    ooms: int = 0
    allocations: int = 0


class Adapter(Protocol):
    """Built on the job's thread once the framework uses CUDA; called on the agent's thread."""

    def pools(self, watched: bool) -> list[Pool]:
        """The figures now. `watched` means that a monitor is waiting for them."""

    def predict(self) -> tuple[int, bool]:
        """The bytes that `empty_cache` would return, and whether that is exact or a bound."""

    def empty_cache(self, deadline: float) -> tuple[int, int]:
        """Release the cache, starting no later than `deadline`. Returns predicted and returned."""
