"""The state of a *definition*: a function, class, module or singleton that is copied by value.

A worker keeps one object for each definition, so that `isinstance` and `is` hold from job to job, and
overwrites its state for each job. A *slot* is one entry of that state.
"""

import abc
import gc
import re
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from enum import EnumType
from functools import partial
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

from anyworker.serialization import identity
from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.bytecode import analyze_code
from anyworker.serialization.skeletons import FIXED_MEMBERS, MODULE_REFERENCE, is_standard_namespace

# A state is these four dicts. An attribute without a leading underscore is one of the `INSTRUCTIONS`.
ATTRIBUTES, MEMBERS, CELLS, GLOBALS = range(4)
State = tuple[dict[Any, Any], ...]
Slot = tuple[int, Any]
Predicate = Callable[[Any], bool]

# Caches, and what the attributes or the skeleton cover.
ANNOTATION_MEMBERS = frozenset({"__annotations__", "__annotate_func__", "__annotations_cache__"})
IGNORED_MEMBERS = (
    FIXED_MEMBERS
    | ANNOTATION_MEMBERS
    | {"__weakref__", "__slotnames__", "_abc_impl", "cache_parameters", "_inverted_"}
)
IGNORED_GLOBALS = frozenset(
    {"__builtins__", "__loader__", "__spec__", "__warningregistry__", MODULE_REFERENCE}
)
DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
SMALL_TYPES = ATOMS | {FunctionType}
LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)

# In a worker, by the id of a namespace: the globals for which the caller's values are ignored.
owned_globals: dict[int, set[str]] = {}
# In a worker: collects the writes while a value is decoded, if they are needed later.
write_log: list[list[tuple[Any, State, bool]]] = []


def get_namespace(definition: Any) -> dict[str, Any]:
    if type(definition) is FunctionType:
        return definition.__globals__
    if isinstance(definition, ModuleType):
        return vars(definition)
    return vars(sys.modules["__main__"]) if definition.__module__ == "__main__" else {}


def get_name(function: object) -> str:
    while hasattr(function, "func") and not hasattr(function, "__qualname__"):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__)).rpartition("<locals>.")[2]


def read_state(definition: Any, accepts: Predicate | None = None) -> State:
    """`accepts` filters the optional globals, which only annotations or computed names may refer to."""
    if type(definition) is FunctionType:
        return _read_function(definition, accepts)
    if isinstance(definition, ModuleType):
        return {}, {}, {}, _read_globals(vars(definition), sorted(vars(definition).keys() - IGNORED_GLOBALS))
    members = {
        name: value
        for name, value in getattr(definition, "__dict__", {}).items()
        if name not in IGNORED_MEMBERS
        and not (type(value) in DESCRIPTORS and value.__objclass__ is definition)
    }
    attributes = _read_class_attributes(definition) if isinstance(definition, type) else {}
    return attributes, members, {}, _read_optional_globals(definition, attributes, accepts)


def _read_function(function: FunctionType, accepts: Predicate | None) -> State:
    info, namespace = analyze_code(function.__code__), function.__globals__
    attributes = {
        "__name__": function.__name__,
        "__qualname__": function.__qualname__,
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
    }
    _read_annotations(function, attributes)
    if sys.version_info >= (3, 12):
        attributes["__type_params__"] = function.__type_params__
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        if cell != CellType():
            cells[index] = cell.cell_contents
    values = {}
    if not is_standard_namespace(namespace):
        values = _read_optional_globals(function, attributes, accepts)
        if info.global_names:
            values |= _read_globals(namespace, info.global_names)
            attributes["absent"] = tuple([name for name in info.global_names if name not in values])
    used = [*values.values(), *cells.values(), *(function.__defaults__ or ())]
    if ModuleType in map(type, used):
        attributes["imports"] = info.find_submodules(used)
    return attributes, function.__dict__.copy(), cells, values


def _read_class_attributes(cls: type) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "__name__": type.__dict__["__name__"].__get__(cls),
        "__qualname__": cls.__qualname__,
        "__bases__": cls.__bases__,
    }
    if not ANNOTATION_MEMBERS.isdisjoint(vars(cls)):
        _read_annotations(cls, attributes)
    if "_abc_impl" in vars(cls):
        attributes["registry"] = _read_registry(cls)
    if isinstance(cls, EnumType):
        attributes |= {f"member {name}": vars(each) for name, each in vars(cls)["_member_map_"].items()}
    return attributes


def _read_registry(cls: type) -> tuple[type, ...]:
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]  # There is no public way to list them.
    return tuple([subclass for reference in references if (subclass := reference()) is not None])


def _read_annotations(definition: Any, attributes: dict[str, Any]) -> None:
    try:
        attributes["__annotations__"] = definition.__annotations__
    except Exception:  # From 3.14 they are lazy, and may name what only a type checker imports.
        annotationlib = import_module("annotationlib")
        attributes["annotations"] = annotationlib.get_annotations(
            definition, format=annotationlib.Format.STRING
        )


def _read_optional_globals(
    definition: Any, attributes: dict[str, Any], accepts: Predicate | None
) -> dict[str, Any]:
    namespace, names = get_namespace(definition), []
    is_function = type(definition) is FunctionType
    own_name, dot, _ = attributes.get("__qualname__", "").partition(".")
    if own_name in namespace and not (is_function and dot) and identity.is_named(definition):
        names.append(own_name)  # For `pickle` in a job.
    for annotation in (attributes.get("__annotations__") or attributes.get("annotations") or {}).values():
        if not isinstance(annotation, type):  # For `get_type_hints`.
            text = annotation if type(annotation) is str else repr(annotation)
            names += [word for word in re.findall(r"(?<![.\w])\w+", text) if _is_type(namespace.get(word))]
    if is_function:
        names += analyze_code(definition.__code__).query_names
    if is_function and (literals := analyze_code(definition.__code__).dynamic_names) is not None:
        names += [  # Other data could be large, so it is a NameError in the job.
            name
            for name, value in namespace.copy().items()
            if (name in literals or _is_type(value) or type(value) in SMALL_TYPES)
            and name not in IGNORED_GLOBALS
        ]
    if not names:
        return {}
    return {
        name: each for name, each in _read_globals(namespace, names).items() if not accepts or accepts(each)
    }


def _is_type(value: object) -> bool:
    return isinstance(value, type | ModuleType) or type(value).__module__ in ("typing", "types")


def _read_globals(namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
    values = {name: namespace[name] for name in names if name in namespace}
    if LAZY_IMPORT in map(type, values.values()):
        for name in [name for name, value in values.items() if type(value) is LAZY_IMPORT]:
            del values[name]
            with suppress(ImportError):  # It matters only if the job uses the name, which then fails.
                values[name] = eval(name, namespace)
    return values


def write_state(definition: Any, state: State, is_complete: bool = True) -> None:
    """In a worker. A complete state also removes what an earlier job has added."""
    attributes, members, cells, values = state
    if write_log:
        write_log[-1].append((definition, state, is_complete))
    owned: frozenset[Slot] = frozenset()
    if known := identity.find_identity(definition):
        if known.is_frozen:
            return
        known.is_empty, owned = False, known.owned_slots
    if members or (is_complete and not isinstance(definition, ModuleType)):
        _write_members(definition, members, is_complete, {key for table, key in owned if table == MEMBERS})
    for index, cell in enumerate(definition.__closure__ or ()) if type(definition) is FunctionType else ():
        if (CELLS, index) not in owned:
            if index in cells:
                cell.cell_contents = cells[index]
            elif is_complete:
                del cell.cell_contents
    for name, value in attributes.items():
        if not owned or (ATTRIBUTES, name) not in owned:
            _write_attribute(definition, name, value)
    if values or "absent" in attributes:
        _write_globals(definition, values, attributes.get("absent", ()), is_complete)


def write_slot(definition: Any, slot: Slot, value: object) -> None:
    state: State = {}, {}, {}, {}
    state[slot[0]][slot[1]] = value
    write_state(definition, state, False)


def write_callers_state(definition: Any, state: State) -> None:
    write_state(definition, state)
    if known := identity.find_identity(definition):
        known.is_from_caller = True


def write_returned_state(definition: Any, state: State) -> None:
    """In the caller, where a result must change neither an existing class nor `__main__`."""
    known = identity.find_identity(definition)
    if known is None or known.is_empty:
        write_state(definition, (*state[:GLOBALS], {}) if known else state)


def _write_members(owner: Any, members: dict[str, Any], is_complete: bool, owned: set[str]) -> None:
    current = getattr(owner, "__dict__", {})
    assign: Callable[[str, Any], None]
    delete: Callable[[str], None]
    if isinstance(owner, type):  # Bypasses the metaclass, which may forbid changes.
        assign, delete = partial(type.__setattr__, owner), partial(type.__delattr__, owner)
    elif current or members:
        assign, delete = current.__setitem__, current.__delitem__
    else:
        return
    for name in current.keys() - members.keys() - IGNORED_MEMBERS - owned if is_complete else ():
        if not (type(current[name]) in DESCRIPTORS and current[name].__objclass__ is owner):
            delete(name)
    for name, value in members.items():
        if name == "_value2member_map_" and current.get(name):  # Combinations of flags keep their identity.
            current[name].update(value or {})
        elif name not in owned and (name not in current or current[name] is not value):
            assign(name, value)


def _write_attribute(definition: Any, name: str, value: Any) -> None:
    if name[0] != "_":
        instruction, _, member_name = name.partition(" ")
        INSTRUCTIONS[instruction](
            vars(definition)["_member_map_"][member_name] if member_name else definition, value
        )
    elif type(definition) is FunctionType:
        if getattr(definition, name) is not value:  # An assignment would deoptimize its callers.
            setattr(definition, name, value)
    elif name != "__bases__" or definition.__bases__ != value:
        type.__setattr__(definition, name, value)


def _import_submodules(_function: object, names: tuple[str, ...]) -> None:
    for name in names:
        with suppress(ImportError):  # The job will report it, if it needs the module.
            import_module(name)


def _write_registry(cls: Any, subclasses: tuple[type, ...]) -> None:
    if set(_read_registry(cls)) != set(subclasses):
        cls._abc_registry_clear()
        cls._abc_caches_clear()
        for subclass in subclasses:
            abc.ABCMeta.register(cls, subclass)


def _write_subclasses(cls: type, subclasses: list[type]) -> None:
    if len(type.__subclasses__(cls)) > len(subclasses):
        gc.collect()  # Those that earlier jobs created.
    for subclass in subclasses:  # This moves it to the end of `__subclasses__()`.
        type.__setattr__(subclass, "__bases__", subclass.__bases__)


def _write_digest(cached_function: Any, digest: bytes) -> None:
    identity.retain(cached_function)
    if (known := identity.register(cached_function)).digest != digest:
        known.digest = digest
        cached_function.cache_clear()


INSTRUCTIONS: dict[str, Callable[[Any, Any], None]] = {
    "absent": lambda *_: None,  # Globals that the caller does not have. They are written with the others.
    "annotations": lambda definition, value: _write_attribute(definition, "__annotations__", value),
    "digest": _write_digest,
    "imports": _import_submodules,
    "member": lambda member, attributes: _write_members(member, attributes, True, set()),
    "registry": _write_registry,
    "subclasses": _write_subclasses,
}


def _write_globals(
    definition: Any, values: dict[str, Any], absent: tuple[str, ...], is_complete: bool
) -> None:
    namespace = get_namespace(definition)
    if is_complete and isinstance(definition, ModuleType):
        absent = tuple(namespace.keys() - values.keys() - IGNORED_GLOBALS)
    if owned := owned_globals.get(id(namespace)):
        values = {name: value for name, value in values.items() if name not in owned}
    for name in absent:
        if name in namespace and not (owned and name in owned):
            del namespace[name]
    namespace.update(values)
