"""The `OPTIONS` of a backend in the `TASKS` setting."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS, connections

from anyworker.queue.options import Duration
from anyworker.validation import validate_choice, validate_integer


class BackendOptions(NamedTuple):
    store: str | None = None
    database: str = DEFAULT_DB_ALIAS
    url_parameters: Mapping[str, Any] = {}
    attempts: int = 1  # Django's own backends never retry, so a task may not be safe to repeat.
    keep: Duration | None = 24 * 3600
    lease: Duration = 10
    imports: Sequence[str] = ()

    @property
    def uses_database(self) -> bool:
        """Whether the jobs are in `database` itself."""
        return self.store is None and connections[self.database].vendor == "postgresql"


def parse_options(values: Mapping[str, Any]) -> BackendOptions:
    """Raises `TypeError` or `ValueError`. `Queue` validates the options that are passed on to it."""
    for name in values:
        validate_choice("an option's name", name, BackendOptions._fields)
    options = BackendOptions(**values)
    validate_choice("database", options.database, tuple(connections))
    validate_integer("attempts", options.attempts, 1)
    imports = options.imports
    if not isinstance(imports, list | tuple) or not all(isinstance(name, str) for name in imports):
        raise TypeError(f"imports must be a list of module names, not {imports!r:.80}")
    if not isinstance(options.url_parameters, Mapping):
        raise TypeError(f"url_parameters must be a dict, not a {type(options.url_parameters).__name__}")
    if options.url_parameters and not options.uses_database:
        raise ValueError("url_parameters applies only if database is PostgreSQL and no store is given")
    return options
