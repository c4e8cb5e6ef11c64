"""The pickler that copies definitions by value. Its subclasses decide how each one is decoded."""

import copyreg
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from enum import Enum
from importlib import import_module
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from anyworker.runtime import IN_BROWSER
from anyworker.serialization import definitions, identity, reducers, skeletons
from anyworker.serialization.buffers import LARGE_BYTES, PROTOCOL, Attach, Body, Received, pack_block
from anyworker.serialization.bytecode import analyze_code
from anyworker.serialization.definitions import State
from anyworker.serialization.reducers import Reducer
from anyworker.serialization.shared import Shared

if IN_BROWSER:
    from anyworker.serialization.javascript import FROM_JAVASCRIPT, dump_within_stack, reduce_proxy

TYPE_NAMES = {kind: name for name, kind in vars(types).items() if isinstance(kind, type)}
MAX_CACHED_TYPES = 1024
# Nearly every pickle calls their functions, so they skip the check.
DECODING_MODULES = frozenset(
    f"{__package__}.{name}" for name in ("definitions", "identity", "skeletons", "templates")
)

Handler = Callable[[Any, Any], Any]
_handlers: dict[type, Handler | None] = {}  # For importable types.


class Pickler(pickle.Pickler):
    """With `attach`, large buffers go beside the pickle."""

    custom_reducers: Mapping[type, Reducer] = {}
    substitutes: Mapping[int, tuple[object, Any]] = {}  # By id: an object and its reduction.
    keeps_memo = False
    allows_writable_in_band = True  # A writable buffer inside the pickle arrives as a bytearray.
    shares_cells = True  # Whether closures over one variable get one cell, and so no token.
    write_state: Callable[[Any, State], None] = staticmethod(definitions.write_state)

    def __init__(self, attach: Attach | None = None) -> None:
        self._attach = attach
        self._pieces: list[Received] = []
        self._buffers: list[memoryview] = []
        # The callbacks must not hold `self`: a cycle would keep everything that was pickled alive.
        super().__init__(
            SimpleNamespace(write=self._pieces.append),
            PROTOCOL,
            buffer_callback=attach and _create_buffer_callback(self._buffers, self.allows_writable_in_band),
        )

    if IN_BROWSER:

        def dump(self, value: object) -> None:
            dump_within_stack(super().dump, value)

    def encode(self, value: object) -> Body:
        """Each call gives an independent pickle."""
        try:
            self.dump(value)
            return pack_block(self._pieces, self._buffers, self._attach or b"".join)
        finally:
            self._pieces.clear()
            self._buffers.clear()
            if not self.keeps_memo:
                self.clear_memo()

    def encode_bytes(self, value: object) -> bytes:
        body = self.encode(value)
        assert isinstance(body, bytes)
        return body

    def measure_size(self, value: object) -> int:
        self.dump(value)
        return sum(map(len, [*self._pieces, *self._buffers]))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            if value.__module__ in DECODING_MODULES or identity.is_importable(value):
                return NotImplemented
            if value.__code__ is reducers.DISPATCHER_CODE:
                return reducers.reduce_dispatcher(value)
            return self.reduce_definition(value)
        if issubclass(kind, type):
            if not identity.is_importable(value):
                return self.reduce_definition(value)
            is_unnamed = value.__module__ == "builtins" and value in TYPE_NAMES
            return (getattr, (types, TYPE_NAMES[value])) if is_unnamed else NotImplemented
        if (
            kind in self.custom_reducers
            and (reduced := self.custom_reducers[kind](value)) is not NotImplemented
        ):
            return reduced
        if self.substitutes and id(value) in self.substitutes:
            return self.substitutes[id(value)][1]
        if kind in copyreg.dispatch_table:
            return NotImplemented
        handler = _handlers[kind] if kind in _handlers else _choose_handler(kind)
        return handler(self, value) if handler else NotImplemented

    def reduce_definition(self, definition: Any) -> Any:
        create, args = self.reduce_skeleton(definition)
        return create, args, self.read_state(definition), None, None, self.write_state

    def reduce_skeleton(self, definition: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if type(definition) is FunctionType:
            code = analyze_code(definition.__code__).marshalled
            cells = definition.__closure__ if self.shares_cells else None
            token = None if cells else self.get_function_token(definition)
            return skeletons.create_function, (token, code, self.describe_namespace(definition), cells)
        if isinstance(definition, ModuleType):
            return skeletons.get_module, (skeletons.describe_namespace(vars(definition)),)
        creation: tuple[Any, ...]
        if isinstance(definition, type):
            creation = skeletons.create_class, *skeletons.describe_class(definition)
        elif type(definition) is reducers.CACHED_FUNCTION:
            creation = reducers.create_cached_function, definition.__wrapped__, definition.cache_parameters()
        else:
            creation = object.__new__, type(definition)
        self.keep_alive(definition)
        return identity.get_or_create, (identity.register(definition).token, *creation)

    def get_function_token(self, function: FunctionType) -> str | None:
        if not identity.is_named(function):
            return None
        self.keep_alive(function)
        return identity.register(function).token

    def keep_alive(self, definition: Any) -> None:
        """The receiver may refer to it by its token."""
        identity.retain(definition)

    def describe_namespace(self, function: FunctionType) -> tuple[Any, ...] | dict[str, Any]:
        return skeletons.describe_namespace(function.__globals__)

    def read_state(self, definition: Any) -> State:
        return definitions.read_state(definition)

    def reduce_shared(self, share: Shared) -> Any:
        return NotImplemented

    def replace_error_parts(self, parts: Any) -> Any:
        """An error's arguments or attributes, as they should be pickled."""
        return parts


def _create_buffer_callback(
    buffers: list[memoryview], allows_writable: bool
) -> Callable[[pickle.PickleBuffer], bool]:
    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) < LARGE_BYTES // 4 and (allows_writable or raw.readonly):
            return True
        buffers.append(raw)
        return False

    return is_in_band


def _choose_handler(kind: Any) -> Handler | None:
    handler: Handler | None
    is_importable = identity.is_importable(kind)
    is_reduced = kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    if kind is CellType:  # Its functions' states have its content.
        handler = _use_reducer(lambda _: (skeletons.create_cell, ()))
    elif kind is Shared:
        handler = _reduce_shared
    elif issubclass(kind, ModuleType):
        handler = _reduce_module
    elif issubclass(kind, BaseException):
        handler = None if _has_own_reducer(kind) else _reduce_error
    elif issubclass(kind, Enum):
        handler = None if is_importable else _use_reducer(skeletons.reduce_enum_member)
    elif IN_BROWSER and issubclass(kind, FROM_JAVASCRIPT):
        handler = reduce_proxy
    elif reducer := reducers.find_reducer(kind) or cloudpickle.Pickler.dispatch_table.get(kind):
        handler = _use_reducer(reducer)
    elif is_reduced:
        handler = _reduce_singleton if kind.__dictoffset__ or not is_importable else None
    else:
        handler = _reduce_library_sentinel if is_importable and reducers.is_sentinel_type(kind) else None
    if is_importable:
        if len(_handlers) >= MAX_CACHED_TYPES:
            _handlers.clear()
        _handlers[kind] = handler
    return handler


def _use_reducer(reducer: Reducer) -> Handler:
    return lambda _, value: reducer(value)


def _reduce_shared(pickler: Pickler, share: Shared) -> Any:
    return pickler.reduce_shared(share)


def _reduce_module(pickler: Pickler, module: ModuleType) -> Any:
    if module is sys.modules.get("__main__") or identity.is_module_importable(module.__name__):
        return import_module, (module.__name__,)
    return pickler.reduce_definition(module)


def _reduce_library_sentinel(_pickler: Pickler, value: object) -> Any:
    return (getattr, identity.find_export(value)) if reducers.is_library_sentinel(value) else NotImplemented


def _reduce_singleton(pickler: Pickler, value: Any) -> Any:
    """A `__reduce__` that returns a global's name works only where a worker can import that global."""
    reduced = value.__reduce_ex__(PROTOCOL)
    if not isinstance(reduced, str):
        return reduced
    is_importable = (
        identity.is_importable(value)
        if hasattr(value, "__wrapped__")
        else (identity.is_module_importable(getattr(value, "__module__", "builtins")))
    )
    return reduced if is_importable else pickler.reduce_definition(value)


def _has_own_reducer(kind: type) -> bool:
    return any(
        cls.__module__ != "builtins" and not vars(cls).keys().isdisjoint(("__reduce__", "__reduce_ex__"))
        for cls in kind.__mro__
    )


def _reduce_error(pickler: Pickler, error: BaseException) -> Any:
    """Plain pickle calls the constructor with `args`, which is wrong for most user-defined exceptions."""
    reduced: Any = error.__reduce__()
    _, args, *rest = reduced
    state = dict(rest[0] or {}) if rest else {}
    slots = object.__getstate__(error)
    if isinstance(slots, tuple):
        state |= slots[1]
    args, state = pickler.replace_error_parts(args), pickler.replace_error_parts(state)
    return _create_error, (type(error), args), state, None, None, _set_attributes


def _create_error(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _set_attributes(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)


def can_pickle(pickler: Pickler, value: object) -> bool:
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True
