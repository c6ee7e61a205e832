"""Turns whatever a handler raised into the failure that the host receives."""

import sys
import traceback
from contextlib import suppress

from wit_world.imports import types

from ._bindings import MAX_U64
from ._codec import well_formed
from ._failure import Failure, Reject, Unavailable


def verdict(error: BaseException) -> types.Failure:
    """A `Failure` keeps its meaning when wrapped by `raise ... from`."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if isinstance(link, Failure):
            return _lower(link, ": ".join([*map(_text, chain), link.reason]))
        chain.append(link)
        link = link.__cause__

    # The verdict matters more than its traceback.
    with suppress(Exception):
        # The compiler knows src/ as /0/.
        sys.stderr.write("".join(traceback.format_exception(error)).replace('"/0/', '"src/'))
    reason = f"{type(error).__name__}: {_text(error)}".removesuffix(": ")
    return types.Failure_Retry(types.Problem("exception", well_formed(reason), None))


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
