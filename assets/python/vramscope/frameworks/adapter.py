"""What the agent needs from a framework.

Each framework's module implements `Adapter`, and `agent.service` calls it.
"""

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
    mostly_graph_pools: bool = False
    mostly_private_pools: bool = False


class Adapter(Protocol):
    """Built once the framework uses CUDA, which may be long after it began to. Building a second is harmless."""

    def pools(self, watched: bool) -> list[Pool]:
        """The figures now. `watched` means that a monitor is waiting for them."""

    def predict(self) -> tuple[int, bool]:
        """The bytes that `release` would return, and whether that is exact or a bound."""

    def select(self, ordinal: int) -> None:
        """Put this thread on a device where the job holds memory, and so has a context."""

    def release(self) -> int:
        """Return the cache to the driver, and say how many bytes that was. No capture is under way."""


class ReleasesNothing:
    """The releasing half of an `Adapter` that has no cache of its own to give back."""

    def predict(self) -> tuple[int, bool]:
        return 0, True

    def select(self, ordinal: int) -> None:
        pass

    def release(self) -> int:
        return 0
