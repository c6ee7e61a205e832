"""Keeps the monotonic clocks running from the build into each instance.

The host's own starts again, so a time from a module's top level would lie in the future: a cache
would not expire, and a rate limiter would sleep.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic_ns, time_ns


class _Clock:
    """Its bound methods stand in for built-ins, since neither binds again as a class attribute."""

    def __init__(self) -> None:
        self.offset: int | None = 0
        self.origin = time_ns() - monotonic_ns()
        self.frozen_at = 0

    def nanoseconds(self) -> int:
        if self.offset is None:
            self.offset = max(self.frozen_at, time_ns() - self.origin) - monotonic_ns()
        return monotonic_ns() + self.offset

    def seconds(self) -> float:
        return self.nanoseconds() / 1e9


@contextmanager
def building() -> Iterator[None]:
    clock = _Clock()
    for name in ("monotonic", "perf_counter"):
        setattr(time, name, clock.seconds)
        setattr(time, f"{name}_ns", clock.nanoseconds)
    yield
    clock.frozen_at = clock.nanoseconds()
    clock.offset = None
