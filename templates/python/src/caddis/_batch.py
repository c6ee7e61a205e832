"""Handlers that take several messages at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ._failure import Retry, Unavailable, causes
from ._message import Message, Output, to_outputs

T = TypeVar("T")
R = TypeVar("R")

# What a batch handler gives for one message: what `handle` would return, or what it would raise.
Result = Output | Sequence[Output] | BaseException | None
BatchHandler = Callable[[list[Message]], Sequence[Result]]

# The SDK's codes for a fault in one message, or in one key.
_ABOUT_ONE = ("state-", "timers-", "json-encode", "kv-invalid", "kv-conflict")


def each(items: Iterable[T], function: Callable[[T], R]) -> list[R | Exception]:
    """Calls `function` with each item, and lists what it returns or raises.

    Outputs are copied, so the function may reuse them and their list.
    """
    results: list[R | Exception] = []
    for item in items:
        try:
            results.append(copied(function(item)))
        except Exception as error:
            results.append(error)
    return results


def copied(returned: object) -> Any:
    """Outputs as they are now, whatever the next call does to them. Anything else is left alone."""
    if isinstance(returned, Output):
        headers = [(name, value) for name, value in returned.headers]
        return Output(
            returned.subject, returned.payload, headers=headers, dedupe_id=returned.dedupe_id
        )
    if isinstance(returned, (list, tuple)) and all(isinstance(it, Output) for it in returned):
        copies = [copied(it) for it in returned]
        return copies if isinstance(returned, list) else tuple(copies)
    return returned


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
        return [error] * count if count == 1 or _is_shared(causes(error)[-1]) else None
    return [it if isinstance(it, BaseException) else _checked(it) for it in results]


def _is_shared(error: BaseException) -> bool:
    """Any other error may be the fault of one message, and must not fail the rest."""
    if isinstance(error, Retry):
        return not error.code.startswith(_ABOUT_ONE)
    return isinstance(error, Unavailable)


def _checked(result: object) -> Sequence[Output] | TypeError:
    try:
        return to_outputs(result)
    except TypeError as error:
        return error
