"""An in-memory stand-in for the host, which every native run of a handler calls."""

import re
from collections import Counter

from . import _host
from ._headers import Headers
from ._host import Entry, HostError, Level, Request
from ._response import Response

_KEY = re.compile(r"[-/=\w]+(\.[-/=\w]+)*", re.ASCII)


class FakeHost:
    """Every bucket exists and starts empty: fill and inspect it through `kv.Bucket`."""

    def __init__(self) -> None:
        self.config: dict[str, str] = {}
        self.logs: list[tuple[Level, str]] = []
        self.requests: list[Request] = []
        # Each request takes the first of these. None stands for no answer.
        self.responses: list[Response | None] = []
        self.denied_buckets: set[str] = set()
        self.kv_unavailable = False
        # A deleted key keeps a revision, like JetStream's delete marker.
        self._slots: dict[tuple[str, str], tuple[bytes | None, int]] = {}
        self._revisions: Counter[str] = Counter()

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
