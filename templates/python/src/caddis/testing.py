"""An in-memory stand-in for the host, which every native run of a handler calls."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from . import _host, _json
from ._batch import BatchHandler, run_batch
from ._codec import Data, to_json
from ._headers import Headers
from ._host import Entry, HostError, Level, Request, ServiceRequest, SqlResult, Statement
from ._message import Message, Output
from ._response import Response
from ._sql_values import to_value
from ._timers import DUE_AT, EPOCH, KEY, MILLISECOND, NAME
from .requests import Reply

T = TypeVar("T")

_KEY = re.compile(r"[-/=\w]+(\.[-/=\w]+)*", re.ASCII)


class Timer(NamedTuple):
    """A timer that waits. A reminder's output has an empty subject."""

    key: str
    name: str | None
    due: datetime
    output: Output


class FakeHost:
    """Every bucket exists and starts empty: fill and inspect it through `kv.Bucket`."""

    def __init__(self) -> None:
        self.config: dict[str, str] = {}
        self.logs: list[tuple[Level, str]] = []
        self.requests: list[Request] = []
        # Each request takes the first of these. None stands for no answer.
        self.responses: list[Response | None] = []
        # The same two for NATS services.
        self.asked: list[ServiceRequest] = []
        self.replies: list[Reply | None] = []
        # Those that succeeded.
        self.statements: list[Statement] = []
        self.sql_unavailable = False
        self._sql_answers: list[tuple[str, SqlResult | HostError]] = []
        self.denied_buckets: set[str] = set()
        self.kv_unavailable = False
        # By order key.
        self.state: dict[str, bytes] = {}
        # The soonest first. They never fire by themselves.
        self.timers: list[Timer] = []
        self.cancelled: list[str] = []
        # The time from which a timer's `after` counts, if not the present.
        self.now: datetime | None = None
        self.state_denied = False
        self.timers_denied = False
        self._keys: dict[str, str] = {}
        self._cancellers: list[str] = []
        # A deleted key keeps a revision, like JetStream's delete marker.
        self._slots: dict[tuple[str, str], tuple[bytes | None, int]] = {}
        self._revisions: Counter[str] = Counter()

    def deliver(
        self, handle: Callable[[Message], T], message: Message, key: str | None = None
    ) -> T:
        """Calls a handler as the host does: a failure undoes its state, timers and statements.

        `key` is the message's order key. The messages without one share the key "".
        """
        if key is not None:
            self._keys[message.id] = key
        undo = self._checkpoint()
        try:
            return handle(message)
        except BaseException:
            undo()
            raise

    def deliver_batch(
        self, handle_batch: BatchHandler, messages: Sequence[Message], keys: Sequence[str] = ()
    ) -> list[Sequence[Output] | BaseException]:
        """Calls a batch handler as the host does, and returns each message's outputs or error.

        A message that fails changes nothing. The batch runs again in halves if the host's would.
        `keys` are the messages' order keys, which differ. By default each message has its id.
        """
        keys = keys or [self._keys.get(message.id, message.id) for message in messages]
        if len(set(keys)) != len(messages):
            raise ValueError("a batch has one message for each key")
        self._keys.update({message.id: key for message, key in zip(messages, keys, strict=True)})
        undo, committed = self._checkpoint(), len(self.statements)
        results = run_batch(handle_batch, list(messages))
        failed = {keys[at] for at, it in enumerate(results or ()) if isinstance(it, BaseException)}
        # The batch is one transaction, so one message's statements cannot be undone alone.
        if results is not None and not (failed and len(self.statements) > committed):
            undo(failed)
            return results
        undo()
        if results is not None and len(messages) == 1:
            return results
        halves = messages[: len(messages) // 2], messages[len(messages) // 2 :]
        return [it for half in halves for it in self.deliver_batch(handle_batch, half)]

    def _checkpoint(self) -> Callable[..., None]:
        """The function undoes what has happened since: to the keys that it is given, or to all."""
        state, timers = self.state.copy(), self.timers.copy()
        cancelled, committed = len(self.cancelled), len(self.statements)

        def undo(keys: set[str] | None = None) -> None:
            def is_undone(key: str) -> bool:
                return keys is None or key in keys

            kept = {key: it for key, it in self.state.items() if not is_undone(key)}
            self.state = kept | {key: it for key, it in state.items() if is_undone(key)}
            waiting = [it for it in self.timers if not is_undone(it.key)]
            waiting += [it for it in timers if is_undone(it.key)]
            self.timers = sorted(waiting, key=lambda it: it.due)
            names = self.cancelled[cancelled:]
            owners = self._cancellers[len(self._cancellers) - len(names) :]
            self.cancelled[cancelled:] = [
                name for name, key in zip(names, owners, strict=True) if not is_undone(key)
            ]
            if keys is None:
                del self.statements[committed:]

        return undo

    def answer_sql(
        self, part: str, rows: Sequence[Mapping[str, object]] = (), *, affected: int | None = None
    ) -> None:
        """Answers the next statement in whose text `part` occurs.

        No SQL runs. A statement with no answer returns no rows and changes one.
        """
        columns = list(rows[0]) if rows else []
        values = [[to_value(row[column]) for column in columns] for row in rows]
        count = len(rows) if affected is None else affected
        self._sql_answers.append((part, SqlResult(columns, values, count)))

    def refuse_sql(self, part: str, sqlstate: str) -> None:
        """Refuses it with PostgreSQL's code, such as "23505" for a unique violation."""
        self._sql_answers.append((part, HostError("refused", "the statement is refused", sqlstate)))

    def give_state(self, key: str, value: object) -> None:
        """Gives a key a JSON value."""
        self.state[key] = to_json(value)

    def read_state(self, key: str) -> Any:
        """A key's value, parsed as JSON, or None."""
        return _json.parse(self.state[key].decode()) if key in self.state else None

    def next_reminder(self) -> Message | None:
        """Takes the soonest reminder from `timers`, as the message that the handler would get."""
        timer = next((timer for timer in self.timers if not timer.output.subject), None)
        if timer is None:
            return None
        self.timers.remove(timer)
        message = self.reminder(timer.key, timer.name, timer.due, timer.output.payload)
        message.headers += timer.output.headers
        return message

    def reminder(self, key: str, name: str | None, due: datetime, payload: Data = b"") -> Message:
        """A reminder that no handler has set."""
        message = Message("", payload)
        self._keys[message.id] = key
        message.headers = [("Caddis-Timer", message.id), (KEY, quote(key))]
        message.headers.append((DUE_AT, due.isoformat()))
        if name is not None:
            message.headers.append((NAME, quote(name)))
        return message

    def setting(self, key: str) -> str | None:
        return self.config.get(key)

    def log(self, level: Level, text: str) -> None:
        self.logs.append((level, text))

    def get(self, bucket: str, key: str) -> Entry | None:
        value, revision = self._slot(bucket, key)
        return None if value is None else Entry(value, revision)

    def put(self, bucket: str, key: str, value: bytes) -> int:
        return self._write(bucket, key, value, None)

    def create(self, bucket: str, key: str, value: bytes) -> int:
        if self.get(bucket, key) is not None:
            raise HostError("conflict")
        return self._write(bucket, key, value, None)

    def update(self, bucket: str, key: str, value: bytes, revision: int) -> int:
        return self._write(bucket, key, value, revision)

    def delete(self, bucket: str, key: str, revision: int | None) -> None:
        self._write(bucket, key, None, revision)

    def send(self, request: Request) -> tuple[int, Headers, bytes]:
        self.requests.append(request)
        if not self.responses:
            raise AssertionError(f"add to `responses` an answer for {request.method} {request.url}")
        response = self.responses.pop(0)
        if response is None:
            raise HostError("unavailable", "no answer")
        return response.status, response.headers, response.body

    def ask(self, request: ServiceRequest) -> tuple[Headers, bytes]:
        self.asked.append(request)
        if not self.replies:
            raise AssertionError(f"add to `replies` an answer for {request.subject}")
        reply = self.replies.pop(0)
        if reply is None:
            raise HostError("unavailable", "no answer")
        return reply.headers, reply.payload

    def query(self, statement: Statement) -> SqlResult:
        if self.sql_unavailable:
            raise HostError("unavailable", "the database is unavailable")
        found = (at for at, (part, _) in enumerate(self._sql_answers) if part in statement.text)
        index = next(found, None)
        answer = SqlResult([], [], 1) if index is None else self._sql_answers.pop(index)[1]
        if isinstance(answer, HostError):
            raise answer
        self.statements.append(statement)
        return answer

    def get_state(self, message_id: str) -> bytes | None:
        return self.state.get(self._key(message_id, "state", self.state_denied))

    def set_state(self, message_id: str, value: bytes | None) -> None:
        key = self._key(message_id, "state", self.state_denied)
        if value is None:
            self.state.pop(key, None)
        else:
            self.state[key] = value

    def set_timer(self, message_id: str, output: Output, due_ms: int, name: str | None) -> None:
        key = self._key(message_id, "timers", self.timers_denied)
        try:
            timer = Timer(key, name, EPOCH + due_ms * MILLISECOND, deepcopy(output))
        except OverflowError:
            raise HostError("invalid", "the due time is too far ahead") from None
        self.timers = sorted([*self._timers_but(key, name), timer], key=lambda it: it.due)

    def cancel_timer(self, message_id: str, name: str) -> None:
        key = self._key(message_id, "timers", self.timers_denied)
        self.timers = self._timers_but(key, name)
        self._cancellers.append(key)
        self.cancelled.append(name)

    def clock(self) -> datetime:
        return self.now or datetime.now(timezone.utc)

    def _key(self, message_id: str, setting: str, is_denied: bool) -> str:
        if is_denied:
            raise HostError("denied", f"the pipeline has no `{setting}`")
        return self._keys.get(message_id, "")

    def _timers_but(self, key: str, name: str | None) -> list[Timer]:
        return [it for it in self.timers if name is None or (it.key, it.name) != (key, name)]

    def _slot(self, bucket: str, key: str) -> tuple[bytes | None, int]:
        if bucket in self.denied_buckets:
            raise HostError("denied", "the bucket is not allowed")
        if not _KEY.fullmatch(key):
            raise HostError(
                "invalid", "a key holds letters, digits and `- / _ =`, between single dots"
            )
        if self.kv_unavailable:
            raise HostError("unavailable", "the bucket is unavailable")
        return self._slots.get((bucket, key), (None, 0))

    def _write(self, bucket: str, key: str, value: bytes | None, expected: int | None) -> int:
        _, revision = self._slot(bucket, key)
        if expected not in (None, revision):
            raise HostError("conflict")
        self._revisions[bucket] += 1
        self._slots[bucket, key] = value, self._revisions[bucket]
        return self._revisions[bucket]


def reset() -> FakeHost:
    """Installs an empty fake, and returns it to arrange and inspect."""
    host = FakeHost()
    _host.install(host)
    return host


reset()
