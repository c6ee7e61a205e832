"""What a handler receives and returns."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from ._codec import Data, from_json, from_text, to_bytes, to_json
from ._failure import Reject
from ._headers import Headers, HeadersLike, find_header, to_headers

_test_ids = itertools.count(1)


def _invalid_json(error: Exception) -> Reject:
    return Reject(f"the payload is not the expected JSON: {error}", code="invalid-json")


def _invalid_text(error: Exception) -> Reject:
    return Reject(f"the payload is not text: {error}", code="invalid-text")


@dataclass(frozen=True)
class Position:
    """Where JetStream keeps a message."""

    stream_name: str
    sequence: int
    stored_at_ns: int


@dataclass(init=False)
class Message:
    """An input. `id` is the same in every retry and replay: use it as an idempotency key."""

    id: str
    subject: str
    headers: Headers
    payload: bytes
    position: Position | None
    reply_to: str | None
    attempt: int
    replays: int

    def __init__(
        self,
        subject: str,
        payload: Data = b"",
        *,
        headers: HeadersLike = (),
        id: str | None = None,
        position: Position | None = None,
        reply_to: str | None = None,
        attempt: int = 1,
        replays: int = 0,
    ) -> None:
        self.id = id or f"{next(_test_ids):032x}"
        self.subject = subject
        self.headers = to_headers(headers)
        self.payload = to_bytes(payload)
        self.position = position
        self.reply_to = reply_to
        self.attempt = attempt
        self.replays = replays

    def header(self, name: str) -> str | None:
        """The first header of this name, in any case."""
        return find_header(self.headers, name)

    def json(self) -> Any:
        """Parses the payload, or rejects the message with the code `invalid-json`."""
        return from_json(self.payload, _invalid_json)

    def text(self) -> str:
        """The payload as UTF-8, or rejects the message with the code `invalid-text`."""
        return from_text(self.payload, _invalid_text)

    def reply(self, payload: Data) -> Output | None:
        """The answer to a core NATS request, or None if this message is not one."""
        return None if self.reply_to is None else Output(self.reply_to, payload)


@dataclass(init=False)
class Output:
    """A message to publish before the input is acknowledged.

    Outputs that share a subject and a `dedupe_id` are stored once within the duplicate window.
    """

    subject: str
    headers: Headers
    payload: bytes
    dedupe_id: str | None

    def __init__(
        self,
        subject: str,
        payload: Data = b"",
        *,
        headers: HeadersLike = (),
        dedupe_id: str | None = None,
    ) -> None:
        self.subject = subject
        self.headers = to_headers(headers)
        self.payload = to_bytes(payload)
        self.dedupe_id = dedupe_id

    @classmethod
    def json(
        cls, subject: str, value: object, *, headers: HeadersLike = (), dedupe_id: str | None = None
    ) -> Output:
        """An output of compact JSON."""
        return cls(subject, to_json(value), headers=headers, dedupe_id=dedupe_id)
