"""Lines for the host's log, which adds the pipeline and the message."""

from . import _host


def trace(text: object) -> None:
    _host.current().log("trace", str(text))


def debug(text: object) -> None:
    _host.current().log("debug", str(text))


def info(text: object) -> None:
    _host.current().log("info", str(text))


def warn(text: object) -> None:
    _host.current().log("warn", str(text))


def error(text: object) -> None:
    _host.current().log("error", str(text))
