"""What a Caddis handler needs: messages, outputs, failures and calls to the host."""

from . import config, http, kv, log, requests, sql, testing
from ._batch import Result, each
from ._failure import Failure, Reject, Retry, Unavailable
from ._message import Message, Output, Position
from ._timers import Reminder

__all__ = [
    "Failure",
    "Message",
    "Output",
    "Position",
    "Reject",
    "Reminder",
    "Result",
    "Retry",
    "Unavailable",
    "config",
    "each",
    "http",
    "kv",
    "log",
    "requests",
    "sql",
    "testing",
]
