"""Between bytes, text and JSON."""

import re
from collections.abc import Callable
from typing import Any

from . import _json
from ._failure import Failure, Retry

Data = bytes | bytearray | memoryview | str

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Checks text on its way to the host, where another type or a lone surrogate would trap."""
    if not isinstance(text, str):
        raise TypeError(f"expected str, not {type(text).__name__}")
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def to_bytes(data: Data) -> bytes:
    if type(data) is bytes:
        return data
    if isinstance(data, str):
        return well_formed(data).encode()
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"expected bytes or str, not {type(data).__name__}")


def to_json(value: object) -> bytes:
    try:
        # A lone surrogate comes out as its JSON escape.
        return _json.write(value).encode("utf-8", "backslashreplace")
    except (TypeError, ValueError, RecursionError) as error:
        raise Retry(f"cannot write JSON: {error}", code="json-encode") from error


def from_text(data: bytes, fail: Callable[[Exception], Failure]) -> str:
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise fail(error) from error


def from_json(data: bytes, fail: Callable[[Exception], Failure]) -> Any:
    try:
        return _json.parse(from_text(data, fail))
    except (ValueError, RecursionError) as error:
        raise fail(error) from error
