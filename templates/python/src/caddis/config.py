"""The pipeline's `config` table."""

from collections.abc import Callable
from typing import TypeVar, overload

from . import _host
from ._failure import Retry

T = TypeVar("T")


@overload
def get(key: str) -> str | None: ...
@overload
def get(key: str, default: T) -> str | T: ...
def get(key: str, default: object = None) -> object:
    """The value, or `default` if it is unset."""
    value = _host.current().setting(key)
    return default if value is None else value


def require(key: str) -> str:
    """The value. An unset key means retry, with the code `config-missing`."""
    value = get(key)
    if value is None:
        raise Retry(f"`{key}` is not set in the pipeline's config", code="config-missing")
    return value


def parse(key: str, convert: Callable[[str], T], default: T) -> T:
    """The value through `convert`, such as `int`. A bad one means retry, as `config-invalid`."""
    value = get(key)
    try:
        return default if value is None else convert(value)
    except (ValueError, ArithmeticError) as error:
        raise Retry(f"`{key}` in the pipeline's config: {error}", code="config-invalid") from error
