"""Setting up a worker of the joblib backend.

Importing this must not load joblib or NumPy: native libraries read their thread limits once, as they load.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from anyworker.serialization import results


class Environment:
    """Unpickling it sets the variables, before the objects after it in the pickle import their modules."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def __reduce__(self) -> Any:
        return _set_variables, (self._variables,)


def _set_variables(variables: dict[str, str]) -> dict[str, str]:
    os.environ.update(variables)
    return variables


def initialize_worker(
    variables: Any, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
) -> object:
    """`variables` is sent as an `Environment`. Setting them here too makes them the initializer's own."""
    _set_variables(variables)
    with suppress(ModuleNotFoundError):  # NumPy is optional.
        from anyworker.compat import memmaps

        results.reducers.update(dict.fromkeys(memmaps.ARRAY_TYPES, memmaps.reduce_result))
    return initializer(*initargs) if initializer else None
