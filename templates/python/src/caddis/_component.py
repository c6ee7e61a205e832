"""The component's entry point, which calls `handle` in handler.py."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from componentize_py_types import Err, Ok
from wit_world import exports

from . import _clock, _entropy, _files, _host, _imports, _snapshot
from ._bindings import RealHost, lift_directly, lift_message, lower_output
from ._message import Message, Output, Position
from ._verdict import verdict

# Or a call at the handler's top level would build the fake's answer into the component.
_host.install(None)
_files.install()
with _clock.building(), _entropy.watch():
    _handle = _imports.import_handler().handle
if inspect.iscoroutinefunction(_handle):
    raise TypeError("`handle` cannot be async: calls to the host block, so use a plain `def`")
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
        return _run(_handle, message)


def _run(handle: Callable[[Message], object], message: Message) -> list[object]:
    try:
        returned = handle(message)
        if returned is None:
            return []
        if isinstance(returned, (list, tuple)):
            return [lower_output(output) for output in returned]
        return [lower_output(returned)]
    except BaseException as error:
        raise Err(verdict(error)) from None
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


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
    Ok(_run(handle, message))
