"""What a handler receives and returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from . import _host
from ._codec import Data, from_json, from_text, to_bytes, to_json
from ._failure import Reject, Retry
from ._headers import Headers, HeadersLike, find_header, to_headers
from ._timers import EPOCH, Delay, Reminder, due_ms, read_reminder

T = TypeVar("T")

_test_ids = itertools.count(1)


def _invalid_json(error: Exception) -> Reject:
    return Reject(f"the payload is not the expected JSON: {error}", code="invalid-json")


def _invalid_text(error: Exception) -> Reject:
    return Reject(f"the payload is not text: {error}", code="invalid-text")


def _invalid_state(error: Exception) -> Retry:
    return Retry(f"the key's state: not the expected JSON: {error}", code="state-invalid")


def _ask(interface: str, call: Callable[..., T], *arguments: object) -> T:
    try:
        return call(*arguments)
    except _host.HostError as error:
        about = "the key's state" if interface == "state" else "a timer"
        raise Retry(f"{about}: {error}", code=f"{interface}-{error.kind}") from None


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

    def stored_at(self) -> datetime | None:
        """When the broker stored it, which no backlog, retry or replay changes."""
        if self.position is None:
            return None
        return EPOCH + timedelta(microseconds=self.position.stored_at_ns // 1000)

    def state(self, default: object = None) -> Any:
        """The value for this message's order key, parsed as JSON, or `default` if it has none."""
        value = self.state_bytes()
        return default if value is None else from_json(value, _invalid_state)

    def set_state(self, value: object) -> None:
        """Replaces the key's value with JSON. That counts only if the message succeeds."""
        self.set_state_bytes(to_json(value))

    def state_bytes(self) -> bytes | None:
        """The key's value as it is stored."""
        return _ask("state", _host.current().get_state, self.id)

    def set_state_bytes(self, value: Data) -> None:
        """Replaces the key's value with bytes or text."""
        _ask("state", _host.current().set_state, self.id, to_bytes(value))

    def clear_state(self) -> None:
        """Removes the key's value. Its timers stay."""
        _ask("state", _host.current().set_state, self.id, None)

    def schedule(
        self,
        output: Output,
        *,
        at: datetime | None = None,
        after: Delay | None = None,
        name: str | None = None,
    ) -> None:
        """Publishes `output` later, if the message succeeds. `after` is seconds or a `timedelta`.

        A `name` replaces the key's timer of that name, and lets a later message cancel it.
        """
        if not isinstance(output, Output):
            raise TypeError(f"expected an Output, not {type(output).__name__}")
        _ask("timers", _host.current().set_timer, self.id, output, due_ms(at, after), name)

    def remind(
        self,
        payload: Data = b"",
        *,
        at: datetime | None = None,
        after: Delay | None = None,
        name: str | None = None,
    ) -> None:
        """Like `schedule`, but this pipeline is called with `payload`, under this message's key."""
        self.schedule(Output("", payload), at=at, after=after, name=name)

    def cancel_timer(self, name: str) -> None:
        """Cancels the key's timer of this name, if there is one."""
        _ask("timers", _host.current().cancel_timer, self.id, name)

    def reminder(self) -> Reminder | None:
        """None unless this message is a reminder."""
        # Any publisher can set the headers, but none can leave the subject empty.
        return None if self.subject else read_reminder(self.headers)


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


def to_outputs(returned: object) -> Sequence[Output]:
    """What a handler returned for one message."""
    if isinstance(returned, Output):
        return [returned]
    if returned is None:
        return []
    outputs: Sequence[Any] = returned if isinstance(returned, (list, tuple)) else [returned]
    for output in outputs:
        if not isinstance(output, Output):
            raise TypeError(
                f"a handler returns None, an Output or a list of them, not {type(output).__name__}"
            )
    return outputs
