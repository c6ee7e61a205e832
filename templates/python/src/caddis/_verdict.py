"""Turns whatever a handler raised into the failure that the host receives."""

import inspect
import sys
import traceback
from contextlib import suppress
from typing import Any, cast

from wit_world.imports import types

from ._bindings import MAX_U64
from ._codec import well_formed
from ._failure import Failure, Reject, Unavailable, causes
from ._files import SOURCE, is_authors


def verdict(error: BaseException, handler: object, message_id: str) -> types.Failure:
    """`message_id` is empty except in a batch, whose messages share their log lines."""
    *wrappers, last = chain = causes(error)
    if isinstance(last, Failure):
        reason = ": ".join([*map(_text, wrappers), last.reason])
        return _lower(last, f"{reason}{_place(chain[::-1], handler)}")

    # The verdict matters more than its traceback.
    with suppress(Exception):
        sys.stderr.write(f"Message {message_id} failed: " if message_id else "")
        sys.stderr.write("".join(traceback.format_exception(error)).replace(f'"{SOURCE}/', '"src/'))
    reason = f"{type(error).__name__}: {_text(error)}".removesuffix(": ") + _place(chain, handler)
    return types.Failure_Retry(types.Problem("exception", well_formed(reason), None))


def _place(errors: list[BaseException], handler: object) -> str:
    """The innermost line of the author's, in the first of these errors that has one."""
    for error in errors:
        lines = [(it.f_code.co_filename, at) for it, at in traceback.walk_tb(error.__traceback__)]
        for path, line in [*reversed(lines), *getattr(error, "_made_at", ())]:
            if is_authors(path):
                return f" (at src{path.removeprefix(SOURCE)}:{line})"
    # Such as for a value that no handler may return.
    code = getattr(inspect.unwrap(cast(Any, handler)), "__code__", None)
    if code is None:
        return ""
    return (
        f" (from the handler at src{code.co_filename.removeprefix(SOURCE)}:{code.co_firstlineno})"
    )


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(no text)"


def _lower(failure: Failure, reason: str) -> types.Failure:
    seconds = failure.retry_after
    millis = None if seconds is None else round(min(max(0, seconds * 1000), MAX_U64))
    problem = types.Problem(well_formed(failure.code), well_formed(reason), millis)
    if isinstance(failure, Reject):
        return types.Failure_Reject(problem)
    if isinstance(failure, Unavailable):
        return types.Failure_Unavailable(problem)
    return types.Failure_Retry(problem)
