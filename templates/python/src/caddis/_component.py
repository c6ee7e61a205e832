"""The component's entry point, which calls `handle` or `handle_batch` in handler.py."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from componentize_py_types import Err, Ok
from wit_world import exports

from . import _clock, _entropy, _files, _host, _imports, _snapshot
from ._batch import copied, outputs_of, run_batch
from ._bindings import RealHost, lift_directly, lift_message, lower_output
from ._message import Message, Output, Position, to_outputs
from ._verdict import verdict

T = TypeVar("T")

# Or a call at the handler's top level would build the fake's answer into the component.
_host.install(None)
_files.install()
with _clock.building(), _entropy.watch():
    _module = _imports.import_handler()
_handle: Any = getattr(_module, "handle", None)
_handle_batch: Any = getattr(_module, "handle_batch", None)
if not (_handle or _handle_batch):
    raise TypeError("src/handler.py needs a function named `handle` or `handle_batch`")
if inspect.iscoroutinefunction(_handle) or inspect.iscoroutinefunction(_handle_batch):
    raise TypeError("a handler cannot be async: calls to the host block, so use a plain `def`")
_snapshot.prepare()
_files.pack()
_host.install(RealHost())
lift_directly()


class Handler(exports.Handler):
    def __init__(self) -> None:
        """The compiler calls this in the build, after every import."""
        _snapshot.finish(_rehearse)

    def handle(self, message: Any) -> list[Any]:
        if _entropy.unseeded:
            _entropy.refresh()
        if _handle:
            return _run(_handle, message, _handle)
        [result] = run_batch(_handle_batch, [message]) or []
        return _run(outputs_of, result, _handle_batch)


class BatchHandler(exports.BatchHandler):
    def handle_batch(self, messages: list[Any]) -> list[Any]:
        _entropy.refresh()
        if not _handle_batch:
            return [_result(_handle_and_copy, it, _handle, it.id) for it in messages]
        ids = [message.id for message in messages]
        # With too few results, the host halves the batch.
        results = run_batch(_handle_batch, messages) or []
        return [_result(outputs_of, it, _handle_batch, ids[at]) for at, it in enumerate(results)]


def _handle_and_copy(message: Message) -> object:
    """The bindings read a batch's outputs only after its last message."""
    return copied(_handle(message))


def _run(
    step: Callable[[T], object], given: T, handler: object, message_id: str = ""
) -> list[object]:
    """`handler` is named in a failure that has no line of the author's."""
    try:
        return [lower_output(output) for output in to_outputs(step(given))]
    except BaseException as error:
        raise Err(verdict(error, handler, message_id)) from None
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _result(step: Callable[[T], object], given: T, handler: object, message_id: str) -> object:
    try:
        return Ok(_run(step, given, handler, message_id))
    except Err as failure:
        return Err(failure.value)


def _rehearse() -> None:
    """Takes a made-up message through the package, and never through the author's handler."""

    def handle(message: Message) -> list[Output]:
        headers = {"Kind": message.header("kind") or ""}
        return [
            Output.json("a", message.json()),
            Output("a", message.text(), headers=headers, dedupe_id="a"),
        ]

    payload = b'{"at":"2026-01-01","all":[1,2.5,true,null,{}]}'
    message = lift_message("0", "a", [("Kind", "a")], payload, Position("A", 1, 1), None, 1, 0)
    _result(handle, message, handle, message.id)
