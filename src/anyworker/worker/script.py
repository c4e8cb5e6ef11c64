"""Loading the Python file that `start_workers` or a `StateWorker` was given."""

import linecache
import os
import sys
from hashlib import sha256
from importlib.util import decode_source
from types import ModuleType
from typing import Any

import cloudpickle

from anyworker.serialization import identity

MODULE_NAME = "__worker__"
Source = tuple[str, bytes | None]  # A path and its content, or a URL alone.


async def _fetch(url: str) -> bytes:
    from pyodide.http import pyfetch

    response = await pyfetch(url)
    if not response.ok:
        raise FileNotFoundError(f"{url} answered {response.status}, and Pyodide has no such file either")
    return bytes(await response.bytes())


def _run(filename: str, source: bytes) -> None:
    code = compile(source, filename, "exec")
    lines = decode_source(source).splitlines(keepends=True)
    linecache.cache[filename] = (len(source), None, lines, filename)
    module = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
    module.__file__ = filename
    cloudpickle.register_pickle_by_value(module)  # The caller cannot import its classes.
    if os.path.isdir(directory := os.path.dirname(filename)):
        sys.path.insert(0, directory)  # As for any script, its neighbours can be imported.
    exec(code, vars(module))
    _name_classes(module, sha256(filename.encode() + source).hexdigest(), "")


def _name_classes(owner: object, script: str, prefix: str) -> None:
    """Alike in every worker, so that an instance can go from one of them, through the caller, to another."""
    for name, value in vars(owner).items():
        if isinstance(value, type) and (value.__module__, value.__qualname__) == (MODULE_NAME, prefix + name):
            identity.register(value, script + value.__qualname__).is_frozen = True
            _name_classes(value, script, f"{value.__qualname__}.")


async def load(source: Source) -> dict[str, Any]:
    """Returns the script's globals."""
    name, content = source
    _run(name, await _fetch(name) if content is None else content)
    return vars(sys.modules[MODULE_NAME])


async def load_handler(source: Source) -> None:
    if not callable((await load(source)).get("on_message")):
        raise TypeError(f"{source[0]} must define a function on_message(data)")


def on_message(data: Any) -> Any:
    return sys.modules[MODULE_NAME].on_message(data)
