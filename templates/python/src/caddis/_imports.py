"""Imports the handler in the build, and says why when something cannot run in a component."""

import ast
import builtins
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from ._files import NATIVE_CODE, PACKAGES, is_authors

_ALTERNATIVES = {
    ("pydantic_core",): "`pydantic<2`, or attrs with cattrs",
    ("orjson", "ujson", "rapidjson", "msgspec"): "`json`",
    ("numpy", "pandas", "scipy", "polars"): "`statistics`, `math` and `csv`",
    ("cryptography", "nacl", "Crypto", "bcrypt"): "`hashlib`, `hmac`, or the package ecdsa",
    ("lxml",): "`xml.etree.ElementTree`",
    ("regex",): "`re`",
    ("psycopg2", "psycopg_binary", "asyncpg"): "`caddis.sql`",
    ("ssl", "_ssl", "aiohttp", "grpc"): "`caddis.http`",
    ("_bz2", "_lzma", "_zstd", "zstandard"): "`gzip` or `zlib`",
}
_NEED_SOCKETS = ("requests", "httpx", "urllib3")

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ENTERED = (*_FUNCTIONS, ast.ClassDef, ast.For, ast.AsyncFor, ast.While)

_USUAL_ENCODINGS = "ascii cp1252 idna latin_1 unicode_escape utf_8_sig utf_16 utf_16_be utf_16_le"
# What these import on first use. Each call starts afresh, and so would import them again.
_COMPANIONS = {
    "datetime": ("_strptime",),
    "encodings": tuple(f"encodings.{it}" for it in _USUAL_ENCODINGS.split()),
    "zoneinfo": ("importlib.resources.readers", "tzdata.zoneinfo"),
}


def import_handler() -> ModuleType:
    _name_ssl()
    try:
        handler = importlib.import_module("handler")
    except ImportError as error:
        _explain(error)
        raise
    for name, members in _authors_imports():
        if name.split(".")[0] in _NEED_SOCKETS:
            raise ImportError(f"`{name}` needs sockets; use `caddis.http`")
        try:
            __import__(name, fromlist=members)
        except Exception as error:
            # It may need the host as it is imported, or belong to a function that no call reaches.
            _explain(error)
    for name in [it for key, names in _COMPANIONS.items() if key in sys.modules for it in names]:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            raise ImportError("`zoneinfo` needs `tzdata`; add it to requirements.txt") from None
    return handler


def _name_ssl() -> None:
    """Python has no `ssl` here. Packages such as PyJWT import this one name, for an annotation."""
    stand_in, usual = SimpleNamespace(SSLContext=type("SSLContext", (), {})), builtins.__import__

    def importing(name: str, *more: Any, **options: Any) -> Any:
        is_only_named = name == "ssl" and more[2:3] == (("SSLContext",),)
        return stand_in if is_only_named else usual(name, *more, **options)

    vars(builtins).update(__import__=importing)


def _authors_imports() -> Iterator[tuple[str, list[str]]]:
    """Also those in functions. To import them now finds what is missing, and spares each call."""
    seen: set[str] = set()
    while paths := _authors_files() - seen:
        seen |= paths
        for path in sorted(paths):
            with open(path, "rb") as file:
                yield from _imports_of(ast.parse(file.read()).body)


def _authors_files() -> set[str]:
    paths = {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}
    return {it for it in paths if is_authors(it)}


def _imports_of(statements: list[ast.stmt]) -> Iterator[tuple[str, list[str]]]:
    """Not those under an `if`, a `try` or a `with`, which may be optional."""
    for statement in statements:
        if isinstance(statement, _ENTERED):
            yield from _imports_of(statement.body)
        elif isinstance(statement, ast.Import):
            yield from ((alias.name, []) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            yield statement.module or "", [alias.name for alias in statement.names]


def _explain(error: BaseException) -> None:
    if reason := _why_it_cannot_run(error):
        raise ImportError(reason) from error


def _why_it_cannot_run(error: BaseException | None) -> str | None:
    """Some packages raise an error of their own over the one that names the module."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        name = (error.name or "").split(".")[0] if isinstance(error, ImportError) else ""
        alternative = next((text for names, text in _ALTERNATIVES.items() if name in names), None)
        advice = f"use {alternative or 'a package in pure Python'}"
        if name in sys.stdlib_module_names and isinstance(error, ModuleNotFoundError):
            return f"Python has no `{name}` inside a component; {advice}"
        # A package whose native code is optional may only lack a name that was misspelt.
        if name and not getattr(error, "name_from", None) and _has_native_code(name):
            return f"`{name}` needs native code, which cannot run in a component; {advice}"
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return None


def _has_native_code(name: str) -> bool:
    beside = [it for it in os.listdir(PACKAGES) if it.startswith(f"{name}.")]
    inside = [it for _, _, names in os.walk(f"{PACKAGES}/{name}") for it in names]
    return any(it.endswith(NATIVE_CODE) for it in beside + inside)
