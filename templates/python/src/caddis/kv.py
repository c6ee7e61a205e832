"""State in the JetStream key-value buckets that the pipeline is allowed.

Writes take effect at once, even if the handler then fails, and one that ends as unavailable may
have happened.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any, Final, TypeVar

from . import _host
from ._codec import Data, from_json, to_bytes, to_json
from ._failure import Failure, Retry, Unavailable
from ._host import Entry, HostError

__all__ = ["DELETE", "MAX_MODIFY_TRIES", "Bucket", "Conflict", "Entry"]

T = TypeVar("T")


class _Marker(Enum):
    DELETE = "delete"


# Not None, so that a forgotten `return` in `modify` cannot delete a value.
DELETE: Final = _Marker.DELETE
MAX_MODIFY_TRIES: Final = 64


class Conflict(Retry):
    """`create` found the key, or the revision was another."""


class Bucket:
    """A bucket, by name. Naming one makes no call. Writes return the key's new revision."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, key: str) -> Entry | None:
        """The value and its revision."""
        return self._call(_host.current().get, key)

    def put(self, key: str, value: Data) -> int:
        """Writes whatever was there."""
        return self._call(_host.current().put, key, to_bytes(value))

    def create(self, key: str, value: Data) -> int:
        """Writes only if the key is absent or deleted."""
        return self._call(_host.current().create, key, to_bytes(value))

    def update(self, key: str, value: Data, revision: int) -> int:
        """Writes only if the key is still at `revision`."""
        return self._call(_host.current().update, key, to_bytes(value), revision)

    def delete(self, key: str, revision: int | None = None) -> None:
        """Deletes the key; with a `revision`, only if it is still at that one."""
        self._call(_host.current().delete, key, revision)

    def get_json(self, key: str, default: object = None) -> Any:
        """The value parsed as JSON, or `default` if the key is absent."""
        return self._parse(key, self.get(key), default)

    def put_json(self, key: str, value: object) -> int:
        """`put`, as JSON."""
        return self.put(key, to_json(value))

    def modify(self, key: str, change: Callable[[Any], T]) -> T:
        """Replaces a JSON value with `change(value)` by compare-and-set, and returns the new one.

        `change` gets None for an absent key, and returns `DELETE` to leave it absent. It runs
        again whenever another writer got in first, up to `MAX_MODIFY_TRIES` times.
        """
        for _ in range(MAX_MODIFY_TRIES):
            entry = self.get(key)
            value = change(self._parse(key, entry, None))
            if value is None:
                raise TypeError("the function given to modify must return a value or kv.DELETE")
            with suppress(Conflict):
                self._swap(key, entry, None if value is DELETE else to_json(value))
                return value
        raise self._failure(key, "conflict", "")

    def _swap(self, key: str, old: Entry | None, new: bytes | None) -> None:
        if old is None:
            if new is not None:
                self.create(key, new)
        elif new is None:
            self.delete(key, old.revision)
        elif new != old.value:
            self.update(key, new, old.revision)

    def _parse(self, key: str, entry: Entry | None, default: object) -> Any:
        if entry is None:
            return default
        return from_json(
            entry.value,
            lambda error: self._failure(key, "invalid", f"not the expected JSON: {error}"),
        )

    def _call(self, call: Callable[..., T], key: str, *rest: object) -> T:
        try:
            return call(self.name, key, *rest)
        except HostError as error:
            raise self._failure(key, error.kind, str(error)) from None

    def _failure(self, key: str, kind: str, detail: str) -> Failure:
        place = f'key "{key}" in bucket "{self.name}"'
        if kind == "conflict":
            return Conflict(f"{place}: another write came first", code="kv-conflict")
        failure = Unavailable if kind == "unavailable" else Retry
        return failure(f"{place}: {detail}", code=f"kv-{kind}")
