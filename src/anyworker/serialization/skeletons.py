"""Empty functions, classes and modules. Their state follows in a second step, so that it may be cyclic."""

import builtins
import sys
import weakref
from abc import ABCMeta
from contextlib import ExitStack, suppress
from enum import Enum, Flag
from importlib import import_module
from types import CellType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple

from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.bytecode import load_code
from anyworker.serialization.identity import IMMUTABLE_TYPE, get_or_create, is_importable

IMPORTED = "import "  # A key's prefix for a module's real globals, in place of a copy of the caller's.
MODULE_REFERENCE = "__anyworker_namespace__"
# Class members that cannot be assigned after the class is created.
FIXED_MEMBERS = frozenset({"__slots__", "__name__", "__dict__", "__class__"})


class Namespace(NamedTuple):
    """Identifies the globals of a function. A worker has one dict for each of the caller's."""

    key: str
    name: str | None
    package: str | None
    file: str | None


modules: weakref.WeakValueDictionary[str, ModuleType] = weakref.WeakValueDictionary()


def is_module_namespace(values: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(str(values.get("__name__"))), "__dict__", None) is values


def is_standard_namespace(values: dict[str, Any]) -> bool:
    """The standard library's generated functions and wrappers use its real globals in a worker too."""
    return str(values.get("__name__")).partition(".")[0] in sys.stdlib_module_names and is_module_namespace(
        values
    )


def describe_namespace(values: dict[str, Any]) -> tuple[Any, ...]:
    """The fields of a `Namespace`, as a plain tuple, which is faster to pickle."""
    name = values.get("__name__")
    if MODULE_REFERENCE in values:
        key = values[MODULE_REFERENCE][0]
    elif is_standard_namespace(values):
        key = f"{IMPORTED}{name}"
    else:
        key = name if is_module_namespace(values) else f"{name}@{id(values)}"
    return key, name, values.get("__package__"), values.get("__file__")


def get_module(fields: tuple[Any, ...]) -> ModuleType:
    if (module := modules.get(fields[0])) is None:
        key, name, package, file = Namespace(*fields)
        if key.startswith(IMPORTED):
            return import_module(key.removeprefix(IMPORTED))
        module = modules[key] = sys.modules[key] if key == "__main__" else ModuleType(str(name))
        values = vars(module)
        values.update({"__package__": package} | ({"__file__": file} if file else {}))
        if key != "__main__":  # Its functions keep the module alive through this reference.
            values.update({"__builtins__": builtins, MODULE_REFERENCE: (key, module)})
    return module


def create_function(
    token: str | None,
    marshalled: bytes,
    namespace: tuple[Any, ...] | dict[str, Any],
    cells: tuple[CellType, ...] | None,
) -> FunctionType:
    code = load_code(marshalled)
    values = namespace if isinstance(namespace, dict) else vars(get_module(namespace))
    if code.co_freevars and cells is None:
        cells = tuple([CellType() for _ in code.co_freevars])
    if token is None:
        return FunctionType(code, values, None, None, cells)
    function: FunctionType = get_or_create(token, FunctionType, code, values, None, None, cells)
    if function.__code__ is not code:  # A notebook's autoreload replaces it.
        function.__code__ = code
    return function


def create_cell() -> CellType:
    return CellType()


def describe_class(cls: type) -> tuple[Any, ...]:
    """The arguments of `create_class`. Public atoms are for a library's hooks, which often read a name."""
    members = {
        name: value
        for name, value in vars(cls).items()
        if (name in FIXED_MEMBERS and type(value) is not GetSetDescriptorType)
        or (name[0] != "_" and type(value) in ATOMS)
    }
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if "__orig_bases__" in vars(cls):  # `Generic` refuses a subclass without it.
        members["__orig_bases__"] = ()
    return type(cls), cls.__name__, cls.__bases__, members


def create_class(metaclass: type, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    """Hooks that are copied do not run again, since their effects are copied too.

    A library's hooks run, so that its registries have the class, unless they fail on a skeleton.
    """
    ancestors = {ancestor for base in bases for ancestor in base.__mro__}
    with ExitStack() as hidden_hooks:
        _hide_hooks(hidden_hooks, [each for each in ancestors if not is_importable(each)])
        library: Any = next(filter(is_importable, metaclass.__mro__))
        if library.__module__ not in ("enum", "typing", "typing_extensions"):
            with suppress(Exception):
                body = library.__prepare__(name, bases)
                body.update(members)
                cls: type = library.__new__(metaclass, name, bases, body)
                library.__init__(cls, name, bases, body)
                return cls
        _hide_hooks(hidden_hooks, [each for each in ancestors if not each.__flags__ & IMMUTABLE_TYPE])
        root: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
        return root.__new__(metaclass, name, bases, members)  # type: ignore[no-any-return]


def _hide_hooks(hidden_hooks: ExitStack, classes: list[type]) -> None:
    for cls in classes:
        if "__init_subclass__" in vars(cls):
            hidden_hooks.callback(type.__setattr__, cls, "__init_subclass__", vars(cls)["__init_subclass__"])
            type.__delattr__(cls, "__init_subclass__")


def reduce_enum_member(member: Enum) -> Any:
    """Its attributes are part of its class's state."""
    cls = type(member)
    is_listed = cls.__members__.get(member._name_) is member
    if not is_listed and not isinstance(member, Flag):
        return cls, (member._value_,)
    base: Any = next(each for each in cls.__mro__ if each.__flags__ & IMMUTABLE_TYPE)
    if hasattr(base, "__getnewargs__"):
        args = base.__getnewargs__(member)
    else:
        args = () if base is object else base.__reduce__(member)[1]
    return get_enum_member, (cls, member._name_, None if is_listed else member._value_, base, args)


def get_enum_member(cls: type, name: str, flags: int | None, base: Any, args: tuple[Any, ...]) -> Any:
    """`flags` is the value of a combination that has no name of its own."""
    table_name, key = ("_member_map_", name) if flags is None else ("_value2member_map_", flags)
    if (table := vars(cls).get(table_name)) is None:
        type.__setattr__(cls, table_name, table := {})
    if key not in table:
        table[key] = base.__new__(cls, *args)
        vars(table[key]).update(_name_=name, _value_=flags)
    return table[key]
