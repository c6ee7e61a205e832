"""The ways in which a handler fails."""

from datetime import timedelta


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


class Retry(Failure):
    """This message may succeed later: spend an attempt and back off."""


class Unavailable(Failure):
    """Something the handler needs is down: pause, and spend no attempt."""


class Reject(Failure):
    """This message can never succeed: dead-letter it now."""
