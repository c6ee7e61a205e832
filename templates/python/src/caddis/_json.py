"""JSON whose numbers are written as they were read. `json` alone rounds fractions to floats."""

import json
import os
import re
from typing import Any, NoReturn


class _Spelled:
    """A number that prints otherwise than it was written. What is computed from it is plain."""

    text: str


class _SpelledFloat(_Spelled, float):
    pass


class _SpelledInt(_Spelled, int):
    pass


_has_met_spelled = False


def _spell(number: _Spelled, text: str) -> _Spelled:
    global _has_met_spelled
    _has_met_spelled = True
    number.text = text
    return number


def spelling(number: float) -> str | None:
    """How it was written, if it prints otherwise."""
    return number.text if isinstance(number, _Spelled) else None


def _read_float(text: str) -> object:
    number = float(text)
    return number if repr(number) == text else _spell(_SpelledFloat(number), text)


def _read_int(text: str) -> object:
    return _spell(_SpelledInt(), text) if text == "-0" else int(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_read_float)
# A call for each integer is slow, and only this one needs it.
_MINUS_ZERO = re.compile(r"-0(?![\d.eE])")
_INT_DECODER = json.JSONDecoder(
    parse_constant=_refuse, parse_float=_read_float, parse_int=_read_int
)
_refuse_type = json.JSONEncoder().default
# The parts in C. For a small document, the Python around them takes as long as they do.
_make_encoder = vars(json.encoder)["c_make_encoder"]
_quote = json.encoder.encode_basestring


def parse(text: str) -> Any:
    decoder: Any = _INT_DECODER if _MINUS_ZERO.search(text) else _DECODER
    try:
        value, end = decoder.scan_once(text, 0)
    except StopIteration:
        return decoder.decode(text)
    # `decode` words the error.
    return decoder.decode(text) if end < len(text) and text[end:].strip(" \t\n\r") else value


def _encode(value: object) -> str:
    # Compact, with keys in their order, and an error for a key of another type or for NaN.
    encoder = _make_encoder({}, _refuse_type, _quote, None, ":", ",", False, False, False)
    return "".join(encoder(value, 0))


def write(value: object) -> str:
    if not _has_met_spelled:
        return _encode(value)
    # Digits travel as a string between marks that no sender can guess, and then lose their quotes.
    mark = os.urandom(16).hex()
    return _encode(_marked(value, mark)).replace(f'"{mark}', "").replace(f'{mark}"', "")


def _marked(value: object, mark: str) -> object:
    if isinstance(value, _Spelled):
        return mark + value.text + mark
    if isinstance(value, dict):
        return {key: _marked(item, mark) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_marked(item, mark) for item in value]
    return value
