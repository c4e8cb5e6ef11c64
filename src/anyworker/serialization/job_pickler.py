"""Pickling one object graph for a worker."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from types import FunctionType
from typing import Any

from anyworker.serialization import definitions, identity, reducers, skeletons, templates
from anyworker.serialization.buffers import Attach
from anyworker.serialization.bytecode import analyze_code
from anyworker.serialization.definitions import GLOBALS, State
from anyworker.serialization.pickler import Pickler, can_pickle
from anyworker.serialization.reducers import Reducer
from anyworker.serialization.shared import Shared, get_shared_value
from anyworker.serialization.templates import Graph

MEMOIZED_TYPES = (str, bytes, tuple, frozenset)

GlobalName = tuple[int, str]  # The id of a namespace, and a name in it.


class Feature(Flag):
    """What a job needs that templates cannot give. With any of these, it takes the uncached path."""

    NONE = 0
    SHARED_CELLS = auto()  # It rebinds a variable of a closure.
    CONSTANT_IDENTITY = auto()  # It compares a constant with `is`.
    SUBCLASSES = auto()  # It calls `__subclasses__()`.
    DYNAMIC_GLOBALS = auto()  # It looks up globals by computed names.
    FILTERED_GLOBALS = auto()  # One of its optional globals cannot be pickled.


class FeatureRequired(BaseException):
    """Restarts the encoding. It is no `Exception`, so that no user's reducer catches it."""

    def __init__(self, features: Feature) -> None:
        self.features = features


@dataclass
class Context:
    """What the picklers of one pool share."""

    reducers: dict[type, Reducer] = field(default_factory=dict)
    graphs: dict[int, tuple[Graph, Feature, bool]] = field(default_factory=dict)
    owned_globals: set[GlobalName] = field(default_factory=set)  # The workers', so jobs leave them out.
    owners_definitions: list[Any] = field(default_factory=list)  # What the values of those may refer to.
    substitutes: dict[int, tuple[object, Any]] = field(default_factory=dict)  # For unpicklable slots.


class JobPickler(Pickler):
    write_state = staticmethod(definitions.write_callers_state)
    shares_cells = False
    uses_owned_globals = False
    is_for_state = False
    _namespace_suffix = ""

    def __init__(
        self, context: Context, attach: Attach | None, use_cache: bool, features: Feature = Feature.NONE
    ) -> None:
        super().__init__(attach)
        self.custom_reducers: Mapping[type, Reducer] = context.reducers
        self.context = context
        self.substitutes = context.substitutes
        self.features = features
        self.use_cache = self.identifies_closures = use_cache
        self.omitted_globals = context.owned_globals
        self.definitions: dict[int, Any] = {}  # All that were copied by value.
        self.templates: dict[int, bytes] = {}
        self.shares: list[Shared] = []
        self.referenced_objects: list[object] = []
        if features is not Feature.NONE:
            self.use_cache = self.identifies_closures = False
            self.shares_cells = Feature.SHARED_CELLS in features

    def reduce_shared(self, share: Shared) -> Any:
        self.shares.append(share)
        return get_shared_value, (share.number, *share.definitions)

    def reduce_definition(self, definition: Any) -> Any:
        if id(definition) in self.templates:
            return identity.get_object, (identity.register(definition).token,)
        self.definitions[id(definition)] = definition
        if self.use_cache and _is_worth_caching(definition):
            return self._reduce_from_graph(definition)
        if (required := find_features(definition)) is not Feature.NONE and required not in self.features:
            raise FeatureRequired(required)
        return super().reduce_definition(definition)

    def _reduce_from_graph(self, root: Any) -> Any:
        graphs = self.context.graphs
        entry = graphs.get(id(root))
        while entry is None or (variables := entry[0].read_variables()) is None:
            entry = graphs[id(root)] = build_graph(self.context, root, entry and entry[0])
        graph, features, uses_owned_globals = entry
        if features is not Feature.NONE:
            raise FeatureRequired(features)
        self.uses_owned_globals |= uses_owned_globals
        self.templates |= graph.templates
        self.definitions |= graph.definitions
        self.referenced_objects.append(graph)
        return templates.reduce_graph(identity.register(root).token, variables)

    def keep_alive(self, definition: Any) -> None:
        self.referenced_objects.append(definition)
        if self.is_for_state or identity.is_named(definition):
            identity.retain(definition)

    def describe_namespace(self, function: FunctionType) -> tuple[Any, ...]:
        """A closure that a state may keep gets globals of its own, which no later call overwrites."""
        key, *rest = fields = skeletons.describe_namespace(function.__globals__)
        if not self.is_for_state or key.startswith(skeletons.IMPORTED) or identity.is_named(function):
            return fields
        self._namespace_suffix = self._namespace_suffix or identity.create_token()
        return f"{key}#{self._namespace_suffix}", *rest

    def get_function_token(self, function: FunctionType) -> str | None:
        """A template may refer to an unnamed function later in this job, and must get the same one."""
        token = super().get_function_token(function)
        return identity.register(function).token if token is None and self.identifies_closures else token

    def read_state(self, definition: Any) -> State:
        if self.features is Feature.NONE:
            state = definitions.read_state(definition)
        else:
            accepts = self._can_pickle_optional if Feature.FILTERED_GLOBALS in self.features else None
            state = definitions.read_state(definition, accepts)
            if Feature.SUBCLASSES in self.features and isinstance(definition, type):
                state[definitions.ATTRIBUTES]["subclasses"] = type.__subclasses__(definition)
        if self.omitted_globals:
            self._omit_globals(definition, state)
        if type(definition) is reducers.CACHED_FUNCTION:
            state[definitions.ATTRIBUTES]["digest"] = self.compute_digest(definition)
        return state

    def _omit_globals(self, definition: Any, state: State) -> None:
        namespace = id(definitions.get_namespace(definition))
        absent = state[definitions.ATTRIBUTES].get("absent", ())
        for name in [
            name for name in (*state[GLOBALS], *absent) if (namespace, name) in self.omitted_globals
        ]:
            self.uses_owned_globals = True
            state[GLOBALS].pop(name, None)

    def _can_pickle_optional(self, value: object) -> bool:
        return can_pickle(RequiredPickler(self.context), value)

    def compute_digest(self, cached_function: Any) -> bytes:
        """Of the function and all that it uses. It is equal for as long as its cache's entries are valid."""
        from hashlib import sha256

        pickler = RequiredPickler(self.context)
        try:
            return sha256(pickler.encode_bytes(cached_function.__wrapped__)).digest()
        finally:
            self.definitions |= pickler.definitions


class RequiredPickler(JobPickler):
    """Pickles what a value certainly needs. Its output is never decoded."""

    def __init__(self, context: Context, attach: Attach | None = None) -> None:
        super().__init__(context, attach, False, ~Feature.SUBCLASSES)

    def _can_pickle_optional(self, value: object) -> bool:
        return False

    def compute_digest(self, cached_function: Any) -> bytes:
        return b""


class ShallowPickler(RequiredPickler):
    """Does not follow definitions."""

    def reduce_definition(self, definition: Any) -> Any:
        self.definitions[id(definition)] = definition
        return int, ()


def _is_worth_caching(definition: Any) -> bool:
    """A local class is often new for each job, and a cache would keep its closures' values alive."""
    if isinstance(definition, type):
        return identity.find_identity(definition) is not None or identity.is_named(definition)
    return type(definition) is FunctionType and identity.is_named(definition)


def find_features(definition: Any) -> Feature:
    features = Feature.NONE
    if type(definition) is FunctionType:
        info = analyze_code(definition.__code__)
        if info.rebinds_closure:
            features |= Feature.SHARED_CELLS
        if "__subclasses__" in info.names:
            features |= Feature.SUBCLASSES
        if info.dynamic_names is not None:
            features |= Feature.DYNAMIC_GLOBALS
        for name in info.globals_compared_by_identity:
            if type(definition.__globals__.get(name)) in MEMOIZED_TYPES:
                features |= Feature.CONSTANT_IDENTITY
    return features


def build_graph(context: Context, root: Any, older: Graph | None) -> tuple[Graph, Feature, bool]:
    reader = JobPickler(Context(owned_globals=context.owned_globals), None, True)
    graph, features = Graph(root, reader.read_state, older), Feature.NONE
    for definition in graph.definitions.values():
        features |= find_features(definition)
    return graph, features, reader.uses_owned_globals


def add_substitutes(
    context: Context, copied: Iterable[Any], is_omitted: Callable[[GlobalName], bool]
) -> bool:
    """Find replacements for the slots that pickle refuses. Returns whether any is new.

    A library's object is the worker's own, and a lock is a new one, as if the worker had run the script.
    """
    count = len(context.substitutes)
    for definition in copied:
        _, members, cells, values = definitions.read_state(definition)
        namespace = id(definitions.get_namespace(definition))
        slots = [
            *members.values(),
            *(each for name, each in values.items() if not is_omitted((namespace, name))),
        ]
        is_local = type(definition) is FunctionType and not identity.is_named(definition)
        for value in slots if is_local else [*slots, *cells.values()]:
            if id(value) not in context.substitutes and not can_pickle(ShallowPickler(context), value):
                if export := identity.find_export(value):
                    context.substitutes[id(value)] = value, (getattr, export)
                elif create_lock := reducers.LOCK_FACTORIES.get(type(value)):
                    context.substitutes[id(value)] = value, (create_lock, ())
    return len(context.substitutes) > count
