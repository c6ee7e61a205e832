"""Requests to the NATS services that the pipeline is allowed.

A request is sent at once, even if the handler then fails.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from . import _host
from ._codec import Data, from_json, from_text, to_bytes, to_json
from ._failure import Retry, Unavailable
from ._headers import Headers, HeadersLike, find_header, to_headers
from ._host import HostError
from ._host import ServiceRequest as Request
from ._response import OUTAGE_STATUSES

__all__ = ["Outage", "Reply", "Request", "ServiceError", "send"]

_ERROR = "Nats-Service-Error"
_ERROR_CODE = "Nats-Service-Error-Code"


class Outage(Unavailable):
    """No reply came, or the service reported the error 429, 502, 503 or 504."""

    reply: Reply | None = None


class ServiceError(Retry):
    """The service reported any other error."""

    reply: Reply


@dataclass(init=False)
class Reply:
    payload: bytes
    headers: Headers

    def __init__(self, payload: Data = b"", *, headers: HeadersLike = ()) -> None:
        self.payload = to_bytes(payload)
        self.headers = to_headers(headers)

    @classmethod
    def error(cls, code: int, reason: str) -> Reply:
        """A service's report of an error, for tests."""
        return cls(headers={_ERROR: reason, _ERROR_CODE: str(code)})

    def header(self, name: str) -> str | None:
        """The first header of this name, in any case."""
        return find_header(self.headers, name)

    def json(self) -> Any:
        """Parses the payload. A bad one means retry, since the message is not at fault."""
        return from_json(self.payload, lambda error: _invalid_reply("the expected JSON", error))

    def text(self) -> str:
        """The payload as UTF-8. A bad one means retry."""
        return from_text(self.payload, lambda error: _invalid_reply("text", error))


def send(
    subject: str, payload: Data = b"", *, json: object = None, headers: HeadersLike = ()
) -> Reply:
    """Sends a request, and waits for the first reply. `json` replaces `payload`.

    A reply with a `Nats-Service-Error-Code` raises `Outage` or `ServiceError`.
    """
    sent = to_bytes(payload) if json is None else to_json(json)
    try:
        received, content = _host.current().ask(Request(subject, to_headers(headers), sent))
    except HostError as error:
        kind = Outage if error.kind == "unavailable" else Retry
        raise kind(f"request on {subject}: {error}", code=f"request-{error.kind}") from None
    reply = Reply(content, headers=received)
    code = reply.header(_ERROR_CODE)
    if code is None:
        return reply
    reason = f"request on {subject}: error {code}: {reply.header(_ERROR) or 'no reason'}"
    is_outage = code in map(str, OUTAGE_STATUSES)
    failure: Outage | ServiceError = (Outage if is_outage else ServiceError)(
        reason, code=f"request-{code}"
    )
    failure.reply = reply
    raise failure


def _invalid_reply(expected: str, error: Exception) -> Retry:
    return Retry(f"the reply is not {expected}: {error}", code="request-invalid-reply")
