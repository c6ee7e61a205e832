"""Carries src/, the packages and the standard library into the component, as read-only files.

The host gives a handler no files. So the build keeps them in memory, compressed, and the functions
that read files look there first. An import inside a function and a package's data then just work.
"""

import builtins
import errno
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

# The compiler's names for src/, .venv's packages and the standard library.
SOURCE, PACKAGES, _LIBRARY = "/0", "/1", "/python"
# They only build or install, or need a screen.
_TOOLS = {
    PACKAGES: ("componentize_py", "pip", "setuptools", "pkg_resources", "_distutils_hack"),
    _LIBRARY: ("config", "ensurepip", "idlelib", "pydoc_data", "_pyrepl", "tkinter", "turtledemo"),
    SOURCE: (),
}
NATIVE_CODE = (".so", ".dylib", ".pyd")

_files: dict[str, tuple[int, bytes]] = {}
_folders: dict[str, list[str]] = {}


def is_authors(path: str) -> bool:
    return path.startswith(f"{SOURCE}/") and not path.startswith(f"{SOURCE}/caddis/")


def _locate(path: Any) -> Any:
    """A relative path starts at the project's root, as it does in unit tests."""
    if isinstance(path, int):
        return path
    whole = os.path.abspath(os.fsdecode(path))
    return SOURCE + whole[4:] if f"{whole}/".startswith("/src/") else whole


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, **_: bool) -> bool:
        return _locate(self.path) in _folders

    def is_file(self, **_: bool) -> bool:
        return not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, **_: bool) -> os.stat_result:
        return os.stat(self.path)


class _Listing(AbstractContextManager["_Listing"], Iterator[_Entry]):
    def __init__(self, folder: str, names: list[str]) -> None:
        self._entries = (_Entry(folder, name) for name in names)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


class _Reader:
    """Its bound methods stand in for built-ins, since neither binds again as a class attribute."""

    def __init__(self) -> None:
        self._open: Callable[..., Any] = open
        self._stat: Callable[..., Any] = os.stat
        self._listdir, self._scandir = os.listdir, os.scandir

    def open(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        path = _locate(file)
        if path not in _files:
            return self._open(path, mode, buffering, encoding, errors, newline, *more, **options)
        if set(mode) - set("rbt"):
            raise OSError(errno.EROFS, "a handler's files are read-only", file)
        content = io.BytesIO(zlib.decompress(_files[path][1]))
        content.name = os.fspath(file)
        if "b" in mode:
            return content
        encoding = "utf-8" if encoding in (None, "locale") else encoding
        return io.TextIOWrapper(content, encoding, errors, newline)

    def stat(self, path: Any, **options: Any) -> Any:
        path = _locate(path)
        if path in _files:
            mode, size = stat.S_IFREG | 0o444, _files[path][0]
        elif path in _folders:
            mode, size = stat.S_IFDIR | 0o555, 0
        else:
            return self._stat(path, **options)
        return os.stat_result((mode, hash(path) & sys.maxsize, 0, 1, 0, 0, size, 0, 0, 0))

    def listdir(self, path: Any = ".") -> list[str]:
        path = _locate(path)
        return list(_folders[path]) if path in _folders else self._listdir(path)

    def scandir(self, path: Any = ".") -> Any:
        names = _folders.get(_locate(path))
        return self._scandir(_locate(path)) if names is None else _Listing(os.fspath(path), names)


def install() -> None:
    """Before other imports, some of which keep the functions that they find."""
    reader = _Reader()
    for module in (builtins, io, sys.modules["_io"]):
        vars(module).update(open=reader.open)
    for module in (os, sys.modules["posix"]):
        vars(module).update(
            stat=reader.stat, lstat=reader.stat, listdir=reader.listdir, scandir=reader.scandir
        )


def pack() -> None:
    """After every import of the build."""
    imported = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    files, folders = {}, {}
    for root, tools in _TOOLS.items():
        for folder, inner, names in os.walk(root):
            left_out = ("__pycache__", *(tools if folder == root else ()))
            # Hidden files may hold secrets.
            inner[:] = [it for it in inner if it[0] != "." and it.split("-")[0] not in left_out]
            names = [it for it in names if it[0] != "." and not it.endswith(NATIVE_CODE)]
            if root == _LIBRARY:
                names = [it for it in names if f"{folder}/{it}" not in imported]
            folders[folder] = inner + names
            for path in (f"{folder}/{name}" for name in names):
                with open(path, "rb") as file:
                    content = file.read()
                files[path] = len(content), zlib.compress(content, 1)
    _files.update(files)
    _folders.update(folders)
    sys.dont_write_bytecode = True
