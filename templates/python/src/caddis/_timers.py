"""Due times, and what a reminder's headers say."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from urllib.parse import unquote

from . import _host
from ._headers import Headers, find_header

KEY = "Caddis-Key"
NAME = "Caddis-Timer-Name"
DUE_AT = "Caddis-Due-At"

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
MILLISECOND = timedelta(milliseconds=1)

Delay = float | timedelta


@dataclass(frozen=True)
class Reminder:
    """`key` is the order key of the message that set it. `due` may be long ago."""

    key: str
    name: str | None
    due: datetime


def read_reminder(headers: Headers) -> Reminder | None:
    due, name = find_header(headers, DUE_AT), find_header(headers, NAME)
    if due is None:
        return None
    key = unquote(find_header(headers, KEY) or "")
    return Reminder(key, name and unquote(name), datetime.fromisoformat(due))


def due_ms(at: datetime | None, after: Delay | None) -> int:
    if at is not None and after is None:
        if at.utcoffset() is None:
            raise ValueError("`at` needs a time zone, such as tzinfo=timezone.utc")
        since_epoch = at - EPOCH
    elif after is not None and at is None:
        delay = after if isinstance(after, timedelta) else timedelta(seconds=after)
        since_epoch = _host.current().clock() - EPOCH + delay
    else:
        raise TypeError("a timer needs either `at` or `after`")
    # Rounded up, so that it is never early.
    return max(0, -(-since_epoch // MILLISECOND))
