"""An HTTP response, and the failures that its status stands for."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import Any

from ._codec import Data, from_json, from_text, to_bytes
from ._failure import Retry, Unavailable
from ._headers import Headers, HeadersLike, find_header, to_headers

OUTAGE_STATUSES = (429, 502, 503, 504)


class Outage(Unavailable):
    """No answer came, or its status was 429, 502, 503 or 504."""

    response: Response | None = None


class StatusError(Retry):
    """`raise_for_status` met a status outside 2xx."""

    response: Response


@dataclass(init=False)
class Response:
    status: int
    headers: Headers
    body: bytes

    def __init__(self, status: int, body: Data = b"", *, headers: HeadersLike = ()) -> None:
        self.status = status
        self.headers = to_headers(headers)
        self.body = to_bytes(body)

    def header(self, name: str) -> str | None:
        """The first header of this name, in any case."""
        return find_header(self.headers, name)

    def json(self) -> Any:
        """Parses the body. A bad one means retry, since the message is not at fault."""
        return from_json(self.body, lambda error: _invalid_body("the expected JSON", error))

    def text(self) -> str:
        """The body as UTF-8. A bad one means retry."""
        return from_text(self.body, lambda error: _invalid_body("text", error))

    def raise_for_status(self) -> Response:
        """Fails on any status outside 2xx, with a code like `http-500`."""
        if not 200 <= self.status < 300:
            raise status_failure(self, "an HTTP request")
        return self

    def retry_after(self) -> float | None:
        """The seconds that `Retry-After` asks for, as a number or as a date still to come."""
        value = (self.header("Retry-After") or "").strip()
        if value.isascii() and value.isdigit():
            return float(value)
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return None
        wait = date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - time.time()
        return wait if wait >= 0 else None


def status_failure(response: Response, request: str) -> Outage | StatusError:
    status = response.status
    failure = (Outage if status in OUTAGE_STATUSES else StatusError)(
        f"{request} got status {status}", code=f"http-{status}", retry_after=response.retry_after()
    )
    failure.response = response
    return failure


def _invalid_body(expected: str, error: Exception) -> Retry:
    return Retry(f"the response is not {expected}: {error}", code="http-invalid-body")
