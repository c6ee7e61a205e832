"""The calls that a host answers. The component installs the real one, and a test the fake."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from ._headers import Headers

if TYPE_CHECKING:
    from ._message import Output

Level = Literal["trace", "debug", "info", "warn", "error"]


class Entry(NamedTuple):
    """A bucket's value, and the revision that wrote it."""

    value: bytes
    revision: int


class Request(NamedTuple):
    """An HTTP request, as it is sent."""

    method: str
    url: str
    headers: Headers
    body: bytes


class ServiceRequest(NamedTuple):
    """A request to a NATS service, as it is sent."""

    subject: str
    headers: Headers
    payload: bytes


SqlValue = bool | int | float | str | bytes | None


class Statement(NamedTuple):
    """An SQL statement, as it is sent."""

    database: str
    text: str
    parameters: list[SqlValue]


class SqlResult(NamedTuple):
    columns: list[str]
    rows: list[list[SqlValue]]
    affected: int


class HostError(Exception):
    """`kind` is the case of the WIT error, such as "denied"."""

    def __init__(self, kind: str, detail: str = "", sqlstate: str = "") -> None:
        super().__init__(detail)
        self.kind = kind
        self.sqlstate = sqlstate


class Host(Protocol):
    def setting(self, key: str) -> str | None: ...
    def log(self, level: Level, text: str) -> None: ...
    def get(self, bucket: str, key: str) -> Entry | None: ...
    def put(self, bucket: str, key: str, value: bytes) -> int: ...
    def create(self, bucket: str, key: str, value: bytes) -> int: ...
    def update(self, bucket: str, key: str, value: bytes, revision: int) -> int: ...
    def delete(self, bucket: str, key: str, revision: int | None) -> None: ...
    def send(self, request: Request) -> tuple[int, Headers, bytes]: ...
    def ask(self, request: ServiceRequest) -> tuple[Headers, bytes]: ...
    def query(self, statement: Statement) -> SqlResult: ...
    def get_state(self, message_id: str) -> bytes | None: ...
    def set_state(self, message_id: str, value: bytes | None) -> None: ...
    def set_timer(self, message_id: str, output: Output, due_ms: int, name: str | None) -> None: ...
    def cancel_timer(self, message_id: str, name: str) -> None: ...
    def clock(self) -> datetime: ...


_installed: Host | None = None


def install(host: Host | None) -> None:
    global _installed
    _installed = host


def current() -> Host:
    if _installed is None:
        raise RuntimeError(
            "config, log, kv, http, sql, requests, state and timers work only inside the handler: "
            "the top level of a module runs when it is built"
        )
    return _installed
