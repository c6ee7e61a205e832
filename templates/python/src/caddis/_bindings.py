"""The real host, through the bindings that componentize-py generates from wit/."""

import operator
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, TypeVar

from componentize_py_types import Err
from wit_world.imports import config, http, kv, log, requests, sql, state, timers, types
from wit_world.imports.types import Header

from ._codec import to_bytes, well_formed
from ._headers import Headers
from ._host import Entry, HostError, Level, Request, ServiceRequest, SqlResult, SqlValue, Statement
from ._message import Message, Output, Position

T = TypeVar("T")

MAX_U64 = 2**64 - 1


class RealHost:
    def setting(self, key: str) -> str | None:
        return config.get(well_formed(key))

    def log(self, level: Level, text: str) -> None:
        log.write(log.Level[level.upper()], well_formed(text))

    def get(self, bucket: str, key: str) -> Entry | None:
        entry = _call_kv(kv.get, bucket, key)
        return None if entry is None else Entry(entry.value, entry.revision)

    def put(self, bucket: str, key: str, value: bytes) -> int:
        return _call_kv(kv.put, bucket, key, value)

    def create(self, bucket: str, key: str, value: bytes) -> int:
        return _call_kv(kv.create, bucket, key, value)

    def update(self, bucket: str, key: str, value: bytes, revision: int) -> int:
        return _call_kv(kv.update, bucket, key, value, _revision(revision))

    def delete(self, bucket: str, key: str, revision: int | None) -> None:
        _call_kv(kv.delete, bucket, key, None if revision is None else _revision(revision))

    def send(self, request: Request) -> tuple[int, Headers, bytes]:
        method, url, headers, body = request
        sent = http.Request(well_formed(method), well_formed(url), lower_headers(headers), body)
        response: Any = _call(http.send, sent)
        return response.status, response.headers, response.body

    def ask(self, request: ServiceRequest) -> tuple[Headers, bytes]:
        subject, headers, payload = request
        reply: Any = _call(requests.send, well_formed(subject), lower_headers(headers), payload)
        return reply.headers, reply.payload

    def query(self, statement: Statement) -> SqlResult:
        database, text, parameters = statement
        values = [_lower_value(value) for value in parameters]
        result = _call(sql.query, well_formed(database), well_formed(text), values)
        rows = [[getattr(value, "value", None) for value in row] for row in result.rows]
        return SqlResult(result.columns, rows, result.affected)

    def get_state(self, message_id: str) -> bytes | None:
        return _call(state.get, well_formed(message_id))

    def set_state(self, message_id: str, value: bytes | None) -> None:
        _call(state.set, well_formed(message_id), value)

    def set_timer(self, message_id: str, output: Output, due_ms: int, name: str | None) -> None:
        name = None if name is None else well_formed(name)
        _call(timers.set, well_formed(message_id), lower_output(output), due_ms, name)

    def cancel_timer(self, message_id: str, name: str) -> None:
        _call(timers.cancel, well_formed(message_id), well_formed(name))

    def clock(self) -> datetime:
        return datetime.now(timezone.utc)


def lift_directly() -> None:
    """Has the bindings make the package's own types, in place of records that it would copy.

    The compiler looks these names up once it has imported the entry point.
    """
    vars(types).update(Header=_lift_header, Position=Position, Message=lift_message)


def _lift_header(name: str, value: str) -> tuple[str, str]:
    return name, value


def lift_message(*fields: Any) -> Message:
    it = object.__new__(Message)
    it.id, it.subject, it.headers, it.payload, it.position, it.reply_to, it.attempt, it.replays = (
        fields
    )
    return it


def lower_headers(headers: Headers) -> list[Header]:
    return [Header(well_formed(name), well_formed(value)) for name, value in headers]


def lower_output(output: Output) -> object:
    subject = well_formed(output.subject)
    # The bindings read any object that has the record's fields.
    if (
        subject is output.subject
        and type(output.payload) is bytes
        and output.headers == []
        and output.dedupe_id is None
    ):
        return output
    return types.Output(
        subject,
        lower_headers(output.headers),
        to_bytes(output.payload),
        None if output.dedupe_id is None else well_formed(output.dedupe_id),
    )


def _lower_value(value: SqlValue) -> sql.Value:
    if value is None:
        return sql.Value_Null()
    if isinstance(value, bool):
        return sql.Value_Boolean(value)
    if isinstance(value, int):
        return sql.Value_Integer(value)
    if isinstance(value, float):
        return sql.Value_Real(value)
    if isinstance(value, bytes):
        return sql.Value_Bytes(value)
    return sql.Value_Text(well_formed(value))


def _revision(revision: int) -> int:
    if not 0 <= operator.index(revision) <= MAX_U64:
        raise ValueError(f"{revision} is not a revision")
    return revision


def _call_kv(call: Callable[..., T], bucket: str, key: str, *rest: object) -> T:
    return _call(call, well_formed(bucket), well_formed(key), *rest)


def _call(call: Callable[..., T], *arguments: object) -> T:
    try:
        return call(*arguments)
    except Err as error:
        kind = type(error.value).__name__.removeprefix("Error_").lower()
        detail = getattr(error.value, "value", "")
        if isinstance(detail, sql.Refusal):
            raise HostError(kind, detail.reason, detail.sqlstate) from None
        raise HostError(kind, detail) from None
