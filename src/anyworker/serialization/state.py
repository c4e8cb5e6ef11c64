"""Encoding a state in one worker, as the argument of the job that loads it in another."""

import sys
from functools import reduce
from types import FunctionType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization import definitions, identity, reducers, skeletons
from anyworker.serialization.buffers import load_block
from anyworker.serialization.definitions import GLOBALS, State
from anyworker.serialization.diagnostics import explain_failure
from anyworker.serialization.pickler import Pickler, can_pickle

REMEDY = """Exclude it from the state, and recreate it in each worker:

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "connection"}

    def __setstate__(self, state):
        vars(self).update(state, connection=connect())"""


def encode_state(state: object) -> bytes:
    try:
        return _StatePickler(b"".join).encode_bytes((state,))
    except Exception as error:
        labels = [("the state: self", state)]
        raise explain_failure(
            labels, lambda part: can_pickle(_StatePickler(), part), error, REMEDY
        ) from error


def decode_state(body: bytes) -> Any:
    try:
        return load_block(body)[0]
    except Exception as error:
        raise SerializationError(f"The state can be encoded, but not decoded again: {error!r}") from error


def _reduce_lock(lock: Any) -> Any:
    return reducers.LOCK_FACTORIES[type(lock)], ()


class _StatePickler(Pickler):
    """Leaves out what every worker has: modules, the script, and whatever came with the class."""

    # A lock excludes only the threads of one process, so each copy of the state gets a new one.
    custom_reducers = dict.fromkeys(reducers.LOCK_FACTORIES, _reduce_lock)

    def reduce_definition(self, definition: Any) -> Any:
        if (known := identity.find_identity(definition)) and known.is_frozen:
            return identity.get_object, (known.token,)
        module = getattr(definition, "__module__", "__main__")
        if module != "__main__" and identity.is_named(definition) and module in sys.modules:
            return _get_by_name, (module, definition.__qualname__)
        return super().reduce_definition(definition)

    def describe_namespace(self, function: FunctionType) -> tuple[Any, ...]:
        key, name, *rest = skeletons.describe_namespace(function.__globals__)
        return (f"{skeletons.IMPORTED}{name}" if _is_imported(function.__globals__) else key), name, *rest

    def read_state(self, definition: Any) -> State:
        state, namespace = super().read_state(definition), definitions.get_namespace(definition)
        if _is_imported(namespace):
            state[GLOBALS].clear()
            state[definitions.ATTRIBUTES].pop("absent", None)
        for name in definitions.owned_globals.get(id(namespace), set()) & state[GLOBALS].keys():
            del state[GLOBALS][name]
        return state


def _is_imported(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") != "__main__" and skeletons.is_module_namespace(namespace)


def _get_by_name(module: str, qualified_name: str) -> Any:
    return reduce(getattr, qualified_name.split("."), sys.modules[module])
