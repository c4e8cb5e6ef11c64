"""Calls a SQL function on a connection that the caller owns. It never commits, rolls back or retries."""

import sys
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any, NamedTuple


class ConnectionAdapter(NamedTuple):
    call_function: Callable[[str, str], Any]  # Takes the quoted name and the argument, and returns the text.
    is_async: bool = False


def adapt_connection(connection: Any) -> ConnectionAdapter:
    import psycopg

    if isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
        return _adapt_psycopg(connection)
    if any(each.__module__.startswith("sqlalchemy.") for each in type(connection).__mro__):
        if hasattr(connection, "scalar"):
            return _adapt_sqlalchemy(connection)
    elif "django.db" in sys.modules and isinstance(vendor := getattr(connection, "vendor", None), str):
        if vendor != "postgresql":
            raise ValueError(f"connection must be to the queue's PostgreSQL database, not to {vendor}")
        return _adapt_django(connection)
    raise TypeError(
        "connection must be a connection of psycopg 3, SQLAlchemy or Django, or a SQLAlchemy session, "
        f"not a {type(connection).__module__}.{type(connection).__qualname__}"
    )


def _build_query(function: str) -> str:
    return f"SELECT {function.replace('%', '%%')}(%s)"


def _adapt_psycopg(connection: Any) -> ConnectionAdapter:
    """Not with the connection's own cursor class or row factory, which the caller may have replaced."""
    from psycopg import AsyncConnection, AsyncCursor, Cursor
    from psycopg.rows import scalar_row

    def call(function: str, argument: str) -> Any:
        with Cursor(connection, row_factory=scalar_row) as cursor:
            return cursor.execute(_build_query(function).encode(), [argument], prepare=False).fetchone()

    async def call_async(function: str, argument: str) -> Any:
        async with AsyncCursor(connection, row_factory=scalar_row) as cursor:
            await cursor.execute(_build_query(function).encode(), [argument], prepare=False)
            return await cursor.fetchone()

    is_async = isinstance(connection, AsyncConnection)
    return ConnectionAdapter(call_async if is_async else call, is_async)


def _adapt_sqlalchemy(connection: Any) -> ConnectionAdapter:
    from sqlalchemy import text

    # A scoped session depends on the current task, and an async call runs in another one.
    target = connection() if hasattr(connection, "session_factory") else connection

    def call(function: str, argument: str) -> Any:
        name = function.replace(":", r"\:")
        return target.scalar(text(f"SELECT {name}(:argument)"), {"argument": argument})

    return ConnectionAdapter(call, iscoroutinefunction(target.scalar))


def _adapt_django(connection: Any) -> ConnectionAdapter:
    def call(function: str, argument: str) -> Any:
        with connection.cursor() as cursor:
            cursor.execute(_build_query(function), [argument])
            return cursor.fetchone()[0]

    return ConnectionAdapter(call)
