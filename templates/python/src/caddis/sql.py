"""Statements in the PostgreSQL databases that the pipeline is allowed.

A call's statements are one transaction, which commits only if the handler succeeds. A statement
that the database refuses is undone alone, so the handler may go on.
"""

from typing import Any, TypeVar

from . import _host, _json
from ._failure import Failure, Reject, Retry, Unavailable
from ._host import HostError, SqlResult, Statement
from ._sql_values import Json, from_value, to_value

__all__ = ["BadData", "Database", "Json", "Refused", "Row", "Statement", "UniqueViolation"]

T = TypeVar("T")


class Refused(Failure):
    """The database refused a statement. `sqlstate` is PostgreSQL's five-character code."""

    sqlstate = ""


class BadData(Refused, Reject):
    """A value does not fit, or a row breaks a constraint other than a foreign key."""


class UniqueViolation(BadData):
    """A unique index or a primary key has the value already."""


class _RefusedForNow(Refused, Retry):
    pass


class Row(dict[str, Any]):
    """By column: None, a bool, an int, a float, bytes, or text for any other type."""

    def read(self, column: str, kind: type[T]) -> T | None:
        """The column as a type such as `Decimal`, `UUID`, `datetime` or `list[int]`."""
        value = self[column]
        try:
            read: T | None = from_value(value, kind)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise _invalid_row(column, getattr(kind, "__name__", str(kind)), error) from error
        return read

    def json(self, column: str) -> Any:
        """Parses a column of JSON."""
        value = self[column]
        try:
            return None if value is None else _json.parse(value)
        except (RecursionError, TypeError, ValueError) as error:
            raise _invalid_row(column, "JSON", error) from error


class Database:
    """A database, by its name in the config. Parameters stand for `$1`, `$2` and so on."""

    def __init__(self, name: str) -> None:
        self.name = name

    def execute(self, statement: str, *parameters: object) -> int:
        """Runs a statement, and returns how many rows it changed."""
        return self._run(statement, parameters).affected

    def query(self, statement: str, *parameters: object) -> list[Row]:
        """Runs a statement, and returns its rows."""
        columns, rows, _ = self._run(statement, parameters)
        # Of two columns with one name, the first counts.
        places = {column: columns.index(column) for column in columns}.items()
        return [Row({column: values[at] for column, at in places}) for values in rows]

    def first(self, statement: str, *parameters: object) -> Row | None:
        """The first row, if there is one."""
        return next(iter(self.query(statement, *parameters)), None)

    def _run(self, text: str, parameters: tuple[object, ...]) -> SqlResult:
        statement = Statement(self.name, text, [to_value(it) for it in parameters])
        try:
            return _host.current().query(statement)
        except HostError as error:
            raise _failure(f'database "{self.name}": {error}', error) from None


def _failure(reason: str, error: HostError) -> Failure:
    state = error.sqlstate
    if error.kind != "refused":
        kind = Unavailable if error.kind == "unavailable" else Retry
        return kind(reason, code=f"sql-{error.kind}")
    refusal: type[Refused] = _RefusedForNow
    if state == "23505":
        refusal = UniqueViolation
    # Another message may yet add or remove the row that a foreign key is about.
    elif state.startswith(("22", "23")) and state not in ("23001", "23503"):
        refusal = BadData
    failure = refusal(reason, code=f"sql-{state}")
    failure.sqlstate = state
    return failure


def _invalid_row(column: str, wanted: str, error: Exception) -> Retry:
    return Retry(f"cannot read column `{column}` as {wanted}: {error}", code="sql-invalid-row")
