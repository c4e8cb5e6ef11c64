"""Removes the keys that a query has inserted into the state's defaultdicts by reading them.

Each one's `default_factory` is wrapped, so a query pays only for the missing keys that it reads. They are
found by a traversal when the state is loaded, and among the new objects after a replayed command.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

# A traversal stops at these, since they lead to globals, which are no part of the state.
BOUNDARY_TYPES = (type, ModuleType, FunctionType, FrameType)
HAS_GC_GENERATIONS = "free-threading" not in sys.version

# By id: a defaultdict, and its length before the first insertion.
insertions: dict[int, tuple[defaultdict[Any, Any], int]] = {}
_loaded: list[defaultdict[Any, Any]] = []
_is_recording = False


class _RecordingFactory:
    __slots__ = ("factory", "mapping")

    def __init__(self, mapping: defaultdict[Any, Any], factory: Callable[..., Any]) -> None:
        self.mapping, self.factory = mapping, factory

    def __call__(self, *args: Any) -> Any:
        if _is_recording:
            insertions.setdefault(id(self.mapping), (self.mapping, len(self.mapping)))
        return self.factory(*args)

    def __eq__(self, other: object) -> bool:
        return self.factory == other

    def __hash__(self) -> int:
        return hash(self.factory)

    def __repr__(self) -> str:
        return repr(self.factory)

    def __reduce__(self) -> Any:
        return [self.factory].__getitem__, (0,)  # Decodes as the factory itself.


def set_recording(is_recording: bool) -> None:
    global _is_recording
    undo_insertions()
    _is_recording = is_recording


def undo_insertions() -> None:
    while insertions:
        _, (mapping, length) = insertions.popitem()
        while len(mapping) > length:
            dict.popitem(mapping)


def track_state(state: object) -> None:
    for mapping in _loaded:  # Breaks the reference cycles, so that the previous state is freed at once.
        mapping.default_factory = _get_factory(mapping)
    _loaded[:] = _find_reachable([state])
    _wrap_factories(_loaded)


class CreationTracker:
    """Tracks the defaultdicts that a replayed command adds, at a cost independent of the state's size.

    The garbage collector's youngest generation lists objects in order of allocation. Such a command has no
    outside effects, so those that outlive it belong to the state, unless it has imported a module.
    """

    def __init__(self, state: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._state = state
        self._found = _find_reachable([*args, *kwargs.values()])
        self._module_count = len(sys.modules)

    def __enter__(self) -> None:
        self._marker = {None}  # Everything after it in the generation is new.
        if HAS_GC_GENERATIONS:
            gc.callbacks.append(self._scan_new_objects)

    def __exit__(self, *_: object) -> None:
        if HAS_GC_GENERATIONS:
            self._scan_new_objects("start", None)
            gc.callbacks.remove(self._scan_new_objects)
        if HAS_GC_GENERATIONS and len(sys.modules) == self._module_count:
            _wrap_factories(self._found)
        else:
            track_state(self._state)

    def _scan_new_objects(self, phase: str, _: object) -> None:
        if phase == "start":  # A collection is about to empty the generation.
            for each in reversed(gc.get_objects(0)):
                if each is self._marker:
                    break
                if issubclass(type(each), defaultdict):
                    self._found.append(each)


def _get_factory(mapping: defaultdict[Any, Any]) -> Callable[..., Any] | None:
    factory = mapping.default_factory
    return factory.factory if isinstance(factory, _RecordingFactory) else factory


def _wrap_factories(mappings: list[defaultdict[Any, Any]]) -> None:
    for mapping in mappings:
        if (factory := _get_factory(mapping)) is not None:
            mapping.default_factory = _RecordingFactory(mapping, factory)


def _find_reachable(roots: list[Any]) -> list[defaultdict[Any, Any]]:
    """Breadth first, so that built-in functions do most of the work, on a whole level at once."""
    found: list[defaultdict[Any, Any]] = []
    visited: dict[int, Any] = {}
    while tracked := list(filter(gc.is_tracked, roots)):
        visited_count = len(visited)
        visited.update(zip(map(id, tracked), tracked, strict=True))
        level = list(islice(reversed(visited.values()), len(visited) - visited_count))
        types = set(map(type, level))
        if matching := {each for each in types if issubclass(each, defaultdict)}:
            found += [each for each in level if type(each) in matching]
        if boundary := {each for each in types if issubclass(each, BOUNDARY_TYPES)}:
            level = [each for each in level if type(each) not in boundary]
        roots = gc.get_referents(*level)
    return found
