"""Which state belongs to the worker, and so lasts from job to job instead of being the caller's copy."""

from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

from anyworker.serialization import identity, skeletons
from anyworker.serialization.bytecode import analyze_code
from anyworker.serialization.constants import ABSENT, is_mutable
from anyworker.serialization.decoder import Writes
from anyworker.serialization.definitions import (
    ATTRIBUTES,
    CELLS,
    GLOBALS,
    MEMBERS,
    Slot,
    State,
    get_namespace,
    owned_globals,
    read_state,
    write_slot,
)
from anyworker.serialization.pickler import Pickler
from anyworker.serialization.templates import find_changed

initializer_writes: Writes = []
# Slots that a job changed in place, perhaps only by filling a cache, with the hash of the caller's value.
_mutation_claims: dict[tuple[object, Slot], int | None] = {}
_initial_globals: dict[int, set[str]] = {}  # By the id of a namespace: its names after the initializer.
_owned_namespaces: list[dict[str, Any]] = []  # Held so that their ids are not reused.


class ChangeTracker:
    """Created between decoding a call and running it. Afterwards, the worker claims what the call changed."""

    def __init__(self, writes: Writes, is_initializer: bool = False) -> None:
        self._writes = writes
        slots = [
            (definition, (table, key), value)
            for definition, state, _ in writes
            for table in (MEMBERS, CELLS, GLOBALS)
            for key, value in state[table].items()
        ]
        for each in slots if _mutation_claims else ():
            _release_if_replaced(*each)
        self._namespaces = [(namespace, namespace.copy()) for namespace in _get_namespaces()]
        self._mutable = [
            (definition, slot, value, None if is_initializer and slot[0] == GLOBALS else _hash_value(value))
            for definition, slot, value in slots
            if is_mutable(value, slot) and not _is_owned(definition, slot)
        ]

    def claim_initializer_state(self) -> None:
        """Also all that it may assign, and the mutable globals that it uses."""
        self._claim_assignments(())
        for definition, slot, value, before in self._mutable:
            if not before or _hash_value(value) != before:
                _own_slots(definition, [slot])
        for function, _, _ in self._writes:
            if type(function) is FunctionType:
                _own_globals(function.__globals__, analyze_code(function.__code__).assigned_globals)
        _initial_globals.update({id(namespace): set(namespace) for namespace in _get_namespaces()})

    def claim_job_changes(self, templates: Collection[bytes]) -> None:
        """As in the standard pools."""
        self._claim_assignments(find_changed(templates))
        for definition, slot, value, before in self._mutable:
            if not _is_owned(definition, slot) and _hash_value(value) != before:
                _own_slots(definition, [slot])
                _mutation_claims[_get_slot_key(definition, slot)] = before

    def _claim_assignments(self, changed: Iterable[tuple[Any, State]]) -> None:
        for namespace, before in self._namespaces:
            _own_globals(namespace, _find_changed_keys(before, namespace, before.keys() | namespace.keys()))
        states: dict[int, tuple[Any, State, bool]] = {}
        for definition, state, is_complete in [*self._writes, *((*each, True) for each in changed)]:
            _, other, was_complete = states.get(id(definition), (None, state, False))
            merged = tuple(first | second for first, second in zip(other, state, strict=True))
            states[id(definition)] = definition, merged, is_complete or was_complete
        for definition, before_state, is_complete in states.values():
            after = read_state(definition)
            for table in MEMBERS, CELLS:
                keys = {*before_state[table], *(after[table] if is_complete else ())}
                _own_slots(
                    definition,
                    [(table, key) for key in _find_changed_keys(before_state[table], after[table], keys)],
                )
            if is_complete and after[ATTRIBUTES].get("registry") != before_state[ATTRIBUTES].get("registry"):
                _own_slots(definition, [(ATTRIBUTES, "registry")])


class _HashPickler(Pickler):
    def reduce_definition(self, definition: Any) -> Any:
        return int, (id(definition),)


def _hash_value(value: object) -> int:
    try:
        return hash(_HashPickler().encode_bytes(value))
    except Exception:  # Such as a connection that the job has put in it.
        return 0


def _get_slot_key(definition: Any, slot: Slot) -> tuple[object, Slot]:
    return id(get_namespace(definition) if slot[0] == GLOBALS else definition), slot


def _release_if_replaced(definition: Any, slot: Slot, value: object) -> None:
    """A value that a job changed in place lasts only until the caller sends a different one."""
    key = _get_slot_key(definition, slot)
    if key in _mutation_claims and _mutation_claims[key] != _hash_value(value):
        del _mutation_claims[key]
        if slot[0] == GLOBALS:
            owned_globals[id(get_namespace(definition))].discard(slot[1])
        elif known := identity.find_identity(definition):
            known.owned_slots -= {slot}
        write_slot(definition, slot, value)


def _find_changed_keys(before: dict[Any, Any], after: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
    return [key for key in keys if before.get(key, ABSENT) is not after.get(key, ABSENT)]


def _get_namespaces() -> list[dict[str, Any]]:
    return [vars(module) for module in skeletons.modules.values()] if skeletons.modules else []


def _is_owned(definition: Any, slot: Slot) -> bool:
    if slot[0] == GLOBALS:
        return slot[1] in owned_globals.get(id(get_namespace(definition)), ())
    known = identity.find_identity(definition)
    return bool(known and slot in known.owned_slots)


def _own_slots(definition: Any, slots: list[Slot]) -> None:
    _own_globals(get_namespace(definition), [key for table, key in slots if table == GLOBALS])
    if slots and (known := identity.find_identity(definition)):
        known.owned_slots |= {slot for slot in slots if slot[0] != GLOBALS}


def _own_globals(namespace: dict[str, Any], names: Collection[str]) -> None:
    if names:
        if id(namespace) not in owned_globals:
            _owned_namespaces.append(namespace)
        owned_globals.setdefault(id(namespace), set()).update(names)


def remove_leftover_globals() -> None:
    """For a job that looks up globals by computed names, and so could find those of an earlier job."""
    for namespace in _get_namespaces():
        kept = {*_initial_globals.get(id(namespace), ()), *owned_globals.get(id(namespace), ())}
        for name in [name for name in namespace if name not in kept and not name.startswith("__")]:
            del namespace[name]


def freeze_initializer_state() -> None:
    """All that came with the initializer stays as it is, so that workers which started alike stay alike."""
    for definition, (attributes, _, _, values), _ in initializer_writes:
        _own_globals(get_namespace(definition), [*values, *attributes.get("absent", ())])
        if known := identity.find_identity(definition):
            known.is_frozen = True
