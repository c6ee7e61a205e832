"""Between Python's values and PostgreSQL's. Most types travel as text."""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, get_args, get_origin

from ._codec import to_json
from ._host import SqlValue
from ._json import spelling

_ARRAY_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"|[{}]|[^{},"]+', re.DOTALL)
# Bounds come first if an index does not start at 1, as in `[0:1]={7,8}`.
_ARRAY = re.compile(r"(?:\[[-\d:\[\]]+\]=)?(\{.*\})", re.DOTALL)
_TEXTS = (str, bytes)


@dataclass(frozen=True)
class Json:
    """A parameter that is sent as JSON. A dict needs none, but a list would be an array."""

    value: object


def to_value(given: object) -> SqlValue:
    if given is None or isinstance(given, (bool, str)):
        return given
    if isinstance(given, int):
        return int(given) if -(2**63) <= given < 2**63 else str(int(given))
    if isinstance(given, float):
        # Only text keeps the digits of a JSON number that a float would change.
        written, number = spelling(given), float(given)
        return written if written and _digits(written) != _digits(repr(number)) else number
    if isinstance(given, (bytes, bytearray, memoryview)):
        return bytes(given)
    if isinstance(given, (dict, Json)):
        return to_json(given.value if isinstance(given, Json) else given).decode()
    if isinstance(given, (list, tuple)):
        return "{" + ",".join(map(_write_item, given)) + "}"
    if isinstance(given, (date, time)):
        return given.isoformat()
    if isinstance(given, timedelta):
        return f"{given.days} days +{given.seconds}.{given.microseconds:06} seconds"
    if _is_a(given, "decimal", "Decimal") or _is_a(given, "uuid", "UUID"):
        return str(given)
    raise TypeError(f"a {type(given).__name__} cannot be a parameter: pass text, or `sql.Json`")


def _digits(number: str) -> str:
    return number.lower().partition("e")[0].replace(".", "").strip("-0")


def _is_a(given: object, module: str, name: str) -> bool:
    """An import would put the module into every handler."""
    return isinstance(given, getattr(sys.modules.get(module), name, ()))


def _write_item(item: object) -> str:
    value = to_value(item)
    if value is None:
        return "NULL"
    if isinstance(value, bytes):
        return "\\\\x" + value.hex()
    if isinstance(value, str) and not isinstance(item, (list, tuple)):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(value)


def from_value(value: Any, kind: Any) -> Any:
    # `int | None` reads as `int`.
    if type(None) in get_args(kind):
        kind = next(it for it in get_args(kind) if it is not type(None))
    if value is None or type(value) is kind:
        return value
    outer = get_origin(kind) or kind
    if outer in (list, tuple, set, frozenset):
        items = value if isinstance(value, list) else _read_array(value)
        kinds = get_args(kind)
        if outer is tuple and kinds and kinds[-1] is not ...:
            return tuple(from_value(*pair) for pair in zip(items, kinds, strict=True))
        return outer([from_value(item, kinds[0]) for item in items] if kinds else items)
    # Any other collection would take the text's characters for its items.
    if isinstance(outer, type) and issubclass(outer, Collection) and not issubclass(outer, _TEXTS):
        raise TypeError("read an array as a list, a tuple or a set, and JSON with `row.json`")
    if isinstance(value, (list, bytes)):
        raise ValueError(f"it is of type {type(value).__name__}")
    text = str(value)
    if kind is bool:
        return {"t": True, "true": True, "f": False, "false": False}[text.lower()]
    if kind is bytes:
        if not text.startswith("\\x"):
            raise ValueError("it is text")
        return bytes.fromhex(text[2:])
    if kind in (datetime, time):
        # Python 3.10, which may run the unit tests, needs six digits and an offset's minutes.
        text = re.sub(r"\.\d+", lambda fraction: fraction[0].ljust(7, "0"), text)
        return kind.fromisoformat(re.sub(r"(:[\d.]+[-+]\d\d)$", r"\1:00", text))
    return date.fromisoformat(text) if kind is date else kind(text)


def _read_array(text: str) -> list[Any]:
    array = _ARRAY.fullmatch(text)
    if array is None:
        raise ValueError("it is not an array")
    open_lists: list[list[Any]] = [[]]
    for token in _ARRAY_TOKEN.finditer(array[1]):
        if token[0] == "{":
            open_lists.append([])
        elif token[0] == "}":
            inner = open_lists.pop()
            open_lists[-1].append(inner)
        elif token[1] is not None:
            open_lists[-1].append(re.sub(r"\\(.)", r"\1", token[1], flags=re.DOTALL))
        else:
            open_lists[-1].append(None if token[0] == "NULL" else token[0])
    [[items]] = open_lists
    return list(items)
