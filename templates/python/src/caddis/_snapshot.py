"""Prepares the interpreter while the component is built."""

import gc
import importlib
import io
import linecache
import sys
from collections.abc import Callable

from ._files import SOURCE

# The compiler imports these last of all, which would leave new holes in the heap.
_LAZY_MODULES = (
    "componentize_py_async_support.futures",
    "componentize_py_async_support.streams",
)

# Enough for the interpreter to specialise the code that it runs.
_REHEARSALS = 100
# A call that grows the memory costs the host a whole new instance.
_FREE_BYTES = 2 << 20
_SMALLEST_HOLE_BYTES = 32 << 10
_MAX_PLUGS = 200_000
_plugs: list[object] = []


def prepare() -> None:
    for name in _LAZY_MODULES:
        importlib.import_module(name)
    # By line, so that what was printed survives a trap.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    _keep_source_lines()


def finish(rehearse: Callable[[], None]) -> None:
    """Each call starts from this state, and the host copies back every page that it writes to."""
    for _ in range(_REHEARSALS):
        rehearse()
    gc.collect()
    _plug_holes()
    bytes(_FREE_BYTES)
    gc.freeze()


def _plug_holes() -> None:
    """The allocator takes the smallest hole that fits, and so would scatter a call's objects."""
    start = last = 0
    while last - start < _SMALLEST_HOLE_BYTES and len(_plugs) < _MAX_PLUGS:
        plug = object()
        _plugs.append(plug)
        if not 0 < id(plug) - last <= 256:
            start = id(plug)
        last = id(plug)


def _keep_source_lines() -> None:
    """Lets tracebacks quote the project's own files."""
    for module in list(sys.modules.values()):
        path = getattr(module, "__file__", None)
        if path and path.startswith(f"{SOURCE}/"):
            # An entry with no modification time is never checked against the disk.
            linecache.cache[path] = (0, None, linecache.getlines(path), path)
