"""A job's working directory, `os.environ` and `sys.path`: the caller's, plus the initializer's changes."""

import logging
import marshal
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from anyworker.runtime import IN_BROWSER

# Logging empties each logger's cache whenever any level is set. While this key is there, none has been.
LEVELS_UNCHANGED = -1
MAX_PATH_BYTES = 4096

_last_encoded: tuple[list[str], object, Mapping[Any, Any], bytes] = [], "", {}, b""


def get_raw_variables() -> Mapping[Any, Any]:
    """For comparisons. `os.environ` itself decodes every entry, which takes longer than a small job."""
    return getattr(os.environ, "_data", os.environ)


def get_working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return ""


@cache
def _create_directory_reader() -> Callable[[], object]:
    """`os.getcwd` releases the GIL, and handing that to the I/O thread would double the cost of `submit`."""
    if sys.platform != "win32" and not IN_BROWSER:
        with suppress(ImportError):  # Some builds have no ctypes.
            import ctypes

            getcwd = ctypes.PyDLL(None).getcwd
            getcwd.restype = ctypes.c_char_p
            return partial(
                getcwd, ctypes.create_string_buffer(MAX_PATH_BYTES), ctypes.c_size_t(MAX_PATH_BYTES)
            )
    return get_working_directory


def encode_environment() -> bytes:
    """In the caller: the body of an ENVIRONMENT frame. It is the same object while nothing changes."""
    global _last_encoded
    directory = _create_directory_reader()()
    path, last_directory, raw_variables, body = _last_encoded
    level_cache = logging.root._cache  # type: ignore[attr-defined]
    is_unchanged = LEVELS_UNCHANGED in level_cache and path == sys.path and directory == last_directory
    if not is_unchanged or raw_variables != getattr(os.environ, "_data", os.environ):
        level_cache[LEVELS_UNCHANGED] = False
        path, raw_variables = list(sys.path), dict(get_raw_variables())
        loggers = {**logging.root.manager.loggerDict, "root": logging.root}
        levels = {
            str(name): int(level) for name, each in loggers.items() if (level := getattr(each, "level", 0))
        }
        variables = {str(name): str(value) for name, value in os.environ.copy().items()}
        body = marshal.dumps(([*map(str, path)], get_working_directory(), variables, {"root": 0} | levels))
        _last_encoded = path, directory, raw_variables, body
    return body


class Environment:
    """In a worker."""

    def __init__(self) -> None:
        self._callers: tuple[list[str], str, dict[str, str]] | None = None
        # Thread limits, and what imports have set: (the caller's value for which it holds, own value).
        self._conditional: dict[str, tuple[str | None, str]] = {}
        self._overrides: dict[str, str | None] = {}
        self._own_path: tuple[list[str], list[str]] = [], []  # Before and after the caller's entries.
        self._own_directory = ""
        self.module_count = 0
        self._record()

    def follow_caller(self, path: list[str], directory: str, variables: dict[str, str]) -> None:
        if self._callers is None:
            self._conditional = {
                name: (None, os.environ[name]) for name in os.environ.keys() - variables.keys()
            }
        self._callers = path, directory, variables
        self._apply()

    def reset(self) -> None:
        """Undo what the last job changed. Also enters a directory that was deleted and created again."""
        if self._applied != (sys.path, get_working_directory(), get_raw_variables()):
            self._apply()

    def keep_changes(self) -> None:
        """Those of the initializer."""
        if self._applied == (sys.path, directory := get_working_directory(), get_raw_variables()):
            return
        if directory != self._applied[1]:
            self._own_directory = directory
        for name in self._variables.keys() | os.environ.keys():
            if self._variables.get(name) != os.environ.get(name):
                self._overrides[name] = os.environ.get(name)
        self._keep_path_entries()
        self._record()

    def keep_import_effects(self) -> None:
        """A module is imported only once in a worker, so what it sets as it is imported must stay."""
        if self.module_count != len(sys.modules):
            self.module_count = len(sys.modules)
            for name, value in os.environ.items():
                if self._callers and self._variables.get(name) != value:
                    self._conditional[name] = self._callers[2].get(name), value
            self._keep_path_entries()

    def _keep_path_entries(self) -> None:
        callers = self._callers[0] if self._callers else []
        first = next((index for index, entry in enumerate(sys.path) if entry in callers), len(sys.path))
        self._own_path = sys.path[:first], [entry for entry in sys.path[first:] if entry not in callers]

    def _apply(self) -> None:
        assert self._callers
        path, directory, variables = self._callers
        if sys.path != (path := [*self._own_path[0], *path, *self._own_path[1]]):
            sys.path[:] = path
        sys.path_importer_cache.clear()  # `invalidate_caches` would import more than a start takes.
        kept = {
            name: value for name, (base, value) in self._conditional.items() if variables.get(name) == base
        }
        expected = {**variables, **kept, **self._overrides}
        for name in expected.keys() | os.environ.keys():
            if (value := expected.get(name)) is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value
        _enter_directory(self._own_directory or directory)
        self._record()

    def _record(self) -> None:
        self._variables = dict(os.environ)
        self._applied = list(sys.path), get_working_directory() or None, dict(get_raw_variables())


def _enter_directory(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError:  # It is deleted. A relative path must fail as in the caller, and not lead elsewhere.
        from tempfile import TemporaryDirectory

        if get_working_directory():
            with suppress(OSError), TemporaryDirectory() as deleted:
                os.chdir(deleted)
