"""Handlers that take several messages at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ._failure import Retry, Unavailable, causes
from ._message import Message, Output, to_outputs

T = TypeVar("T")
R = TypeVar("R")

# What a batch handler gives for one message: what `handle` would return, or what it would raise.
Result = Output | Sequence[Output] | BaseException | None
BatchHandler = Callable[[list[Message]], Sequence[Result]]


def each(items: Iterable[T], function: Callable[[T], R]) -> list[R | Exception]:
    """Calls `function` with each item, and lists what it returns or raises."""
    results: list[R | Exception] = []
    for item in items:
        try:
            results.append(function(item))
        except Exception as error:
            results.append(error)
    return results


def outputs_of(result: object) -> Sequence[Output]:
    if isinstance(result, BaseException):
        raise result
    return to_outputs(result)


def run_batch(
    handle_batch: BatchHandler, messages: list[Message]
) -> list[Sequence[Output] | BaseException] | None:
    """Each message's outputs or error, or None if the batch must be halved."""
    count = len(messages)
    try:
        results = handle_batch(messages)
        if not isinstance(results, (list, tuple)) or len(results) != count:
            raise TypeError("`handle_batch` returns a list with one result for each message")
    except BaseException as error:
        # Any other error may be the fault of one message, and must not fail the rest.
        is_shared = isinstance(causes(error)[-1], (Retry, Unavailable))
        return [error] * count if is_shared or count == 1 else None
    return [it if isinstance(it, BaseException) else each([it], to_outputs)[0] for it in results]
