"""Prepares the interpreter while the component is built. It has no files when it runs."""

import importlib
import io
import linecache
import sys
from pathlib import Path

# The standard library imports these on first use, which would be too late.
_LAZY_MODULES = (
    "_strptime",
    "ast",
    "encodings.ascii",
    "encodings.cp1252",
    "encodings.idna",
    "encodings.latin_1",
    "encodings.unicode_escape",
    "encodings.utf_8_sig",
    "encodings.utf_16",
    "encodings.utf_16_be",
    "encodings.utf_16_le",
    "unicodedata",
)


def prepare() -> None:
    for name in _LAZY_MODULES:
        importlib.import_module(name)
    # By line, so that what was printed survives a trap.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    _keep_source_lines()


def _keep_source_lines() -> None:
    """Lets tracebacks quote the project's own files."""
    root = str(Path(__file__).parent.parent) + "/"
    for module in list(sys.modules.values()):
        path = getattr(module, "__file__", None)
        if path and path.startswith(root):
            # An entry with no modification time is never checked against the disk.
            linecache.cache[path] = (0, None, linecache.getlines(path), path)
