"""The component's entry point, which calls `handle` in handler.py."""

import importlib
import inspect
import sys

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import types

from . import _clock, _entropy, _host, _snapshot
from ._bindings import RealHost, lift_headers, lower_headers
from ._codec import to_bytes, well_formed
from ._message import Message, Output, Position
from ._verdict import verdict

# Or a call at the handler's top level would build the fake's answer into the component.
_host.install(None)
with _clock.building(), _entropy.watch():
    _handle = importlib.import_module("handler").handle
if inspect.iscoroutinefunction(_handle):
    raise TypeError("`handle` cannot be async: calls to the host block, so use a plain `def`")
_snapshot.prepare()
_host.install(RealHost())


class Handler(exports.Handler):
    def handle(self, message: types.Message) -> list[types.Output]:
        try:
            _entropy.refresh()
            return _lower_all(_handle(_lift(message)))
        except BaseException as error:
            raise Err(verdict(error)) from None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


def _lift(message: types.Message) -> Message:
    at = message.position
    return Message(
        message.subject,
        message.payload,
        headers=lift_headers(message.headers),
        id=message.id,
        position=None if at is None else Position(at.stream_name, at.sequence, at.stored_at_ns),
        reply_to=message.reply_to,
        attempt=message.attempt,
        replays=message.replays,
    )


def _lower_all(returned: object) -> list[types.Output]:
    if returned is None:
        return []
    if isinstance(returned, list | tuple):
        return [_lower(output) for output in returned]
    return [_lower(returned)]


def _lower(output: object) -> types.Output:
    if not isinstance(output, Output):
        raise TypeError(
            f"a handler returns None, an Output or a list of them, not {type(output).__name__}"
        )
    return types.Output(
        well_formed(output.subject),
        lower_headers(output.headers),
        to_bytes(output.payload),
        None if output.dedupe_id is None else well_formed(output.dedupe_id),
    )
