"""Headers are a list of pairs, since a name may repeat."""

from collections.abc import Iterable, Mapping

Headers = list[tuple[str, str]]
HeadersLike = Mapping[str, str] | Iterable[tuple[str, str]]


def to_headers(headers: HeadersLike) -> Headers:
    # Asking an abstract class is slow.
    if type(headers) is tuple or type(headers) is list:
        return list(headers)
    return list(headers.items() if isinstance(headers, Mapping) else headers)


def find_header(headers: Headers, name: str) -> str | None:
    name = name.lower()
    for key, value in headers:
        if key.lower() == name:
            return value
    return None
