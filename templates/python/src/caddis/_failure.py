"""The ways in which a handler fails."""

import sys
from datetime import timedelta
from types import FrameType


class Failure(Exception):
    """Raise one of the three subclasses.

    `code` is a short, stable label to group dead letters by. `retry_after`, in seconds or as a
    `timedelta`, replaces the next delay, up to the pipeline's `max_delay`.
    """

    def __init__(
        self, reason: str, *, code: str = "", retry_after: float | timedelta | None = None
    ) -> None:
        super().__init__(reason)
        if isinstance(retry_after, timedelta):
            retry_after = retry_after.total_seconds()
        self.reason = str(reason)
        self.code = str(code)
        self.retry_after = None if retry_after is None else float(retry_after)
        # One that a batch returns, and never raises, has no traceback.
        maker: FrameType | None = sys._getframe(1)
        while maker and maker.f_code.co_name == "__init__":
            maker = maker.f_back
        self._made_at = [(maker.f_code.co_filename, maker.f_lineno)] if maker else []


class Retry(Failure):
    """This message may succeed later: spend an attempt and back off."""


class Unavailable(Failure):
    """Something the handler needs is down: pause, and spend no attempt."""


class Reject(Failure):
    """This message can never succeed: dead-letter it now."""


def causes(error: BaseException) -> list[BaseException]:
    """The error and what it was raised from, up to the first `Failure`, which keeps its meaning."""
    chain = [error]
    # An exception may define its own truth and equality, so only identity is asked.
    while not isinstance(error, Failure) and error.__cause__ is not None:
        error = error.__cause__
        if any(error is it for it in chain):
            break
        chain.append(error)
    return chain
