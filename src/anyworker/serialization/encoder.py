"""Encoding what goes from a caller to its workers."""

import logging
import marshal
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from anyworker.duration import DurationEstimate
from anyworker.serialization import definitions, identity, ownership
from anyworker.serialization.buffers import ATOMS, LARGE_BYTES, PROTOCOL, Attach
from anyworker.serialization.bytecode import analyze_code
from anyworker.serialization.constants import is_mutable
from anyworker.serialization.definitions import GLOBALS, State, get_name
from anyworker.serialization.diagnostics import Labelled, explain_failure
from anyworker.serialization.identity import list_by_value_modules
from anyworker.serialization.job_pickler import (
    Context,
    Feature,
    FeatureRequired,
    GlobalName,
    JobPickler,
    RequiredPickler,
    ShallowPickler,
    add_substitutes,
    build_graph,
)
from anyworker.serialization.pickler import Pickler, can_pickle
from anyworker.serialization.read_only import ReadOnlyPickler, attach_read_only
from anyworker.serialization.reducers import Reducer, Reduction
from anyworker.serialization.shared import Packet, Shared
from anyworker.serialization.templates import Graph

USE_CACHE = True  # The differential tests also run without it.
MAX_ENTRIES = 256
HINT_BYTES = 8 * 2**20
HINT_AFTER_JOBS = 3


class Function(NamedTuple):
    encoded: bytes  # Empty if it is in one pickle with its arguments.
    shares: Sequence[Shared]
    name: str
    estimate: DurationEstimate


@dataclass(slots=True)
class _Constant:
    """A function that has no variables."""

    function: object
    entry: "_Entry"
    graph: Graph | None  # None if it is importable.
    encoded: Function


class _Entry:
    """What is known about the functions that have one code object."""

    def __init__(self, code: object, name: str) -> None:
        self.code = code  # Held so that its id, the cache key, is not reused.
        self.inline = Function(b"", (), name, DurationEstimate())
        self.last_function: Callable[[], object] | None = None
        self.has_variables = False
        self.constant: _Constant | None = None


class Encoder:
    def __init__(self, attach: Attach) -> None:
        self.attach = attach
        self.context = Context()
        self.reducers: dict[type, Reducer] = self.context.reducers
        self._entries: dict[int, _Entry] = {}
        self._last_constant: _Constant | None = None
        self._module_count = 0
        self._by_value: set[str] = set()
        self._large_globals: Counter[str] = Counter()

    def encode_call(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Function, Packet]:
        """The packet has a tuple of arguments, or a list of that, the keywords and perhaps the function."""
        constant = self._last_constant  # Most programs submit one function many times.
        if not (constant and constant.function is function and self._is_current(constant)):
            entry, constant = self._look_up(function)
            self._last_constant = constant
        if constant:
            entry = constant.entry
            if not kwargs and (body := _dump_small_atoms(args)):
                return constant.encoded, Packet((), body, ())
            if constant.graph is None:
                return constant.encoded, self.encode_arguments(entry.inline.name, args, kwargs)
        labels = _label_arguments(entry.inline.name, args, kwargs, function)
        packet, pickler = self.encode_value([function, args, kwargs], labels, includes_owners=True)
        if len(packet.body) >= HINT_BYTES:
            self._warn_of_large_globals(pickler)
        return entry.inline, packet

    def encode_arguments(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_for_state: bool = False
    ) -> Packet:
        if not kwargs and (body := _dump_small_atoms(args)):
            return Packet((), body, ())
        self._validate_graphs()
        values = [args, kwargs] if kwargs else args
        return self.encode_value(values, _label_arguments(name, args, kwargs), is_for_state=is_for_state)[0]

    def get_function(self, function: Callable[..., object]) -> Function:
        """Its `encoded` is empty unless the function has no variables."""
        entry, constant = self._look_up(function)
        return constant.encoded if constant else entry.inline

    def _look_up(self, function: Any) -> tuple[_Entry, _Constant | None]:
        code = function.__code__ if type(function) is FunctionType else _get_code(function)
        if (entry := self._entries.get(id(code))) is None:
            if len(self._entries) >= MAX_ENTRIES:
                self._entries.clear()
            entry = self._entries[id(code)] = _Entry(code, get_name(function))
        self._validate_graphs()
        constant = entry.constant
        if constant and constant.function is function:
            if self._is_current(constant):
                return entry, constant
        elif type(function) is not FunctionType and function is not code:
            return entry, None
        entry.constant = self._encode_constant(entry, function, constant.graph if constant else None)
        return entry, entry.constant

    def _encode_constant(self, entry: _Entry, function: Any, older: Graph | None) -> _Constant | None:
        graph = None
        if type(function) is not FunctionType:
            if not isinstance(function, type | type(len)) or is_mutable(function):
                return None
            if isinstance(function, type) and not identity.is_importable(function):
                return None
        elif not identity.is_importable(function):
            # A closure is often new for each job, so it gets a graph only when it comes a second time.
            if not (entry.last_function and entry.last_function() is function):
                entry.last_function, entry.has_variables = weakref.ref(function), False
                return None
            if entry.has_variables or not USE_CACHE or is_mutable(function) or hasattr(function, "registry"):
                return None
            try:
                graph, features, uses_owned_globals = build_graph(self.context, function, older)
            except Exception:  # The general path will find a substitute, or explain the failure.
                return None
            uses_owners = uses_owned_globals and self.context.owners_definitions
            if features or uses_owners or graph.read_variables() != []:
                entry.has_variables = True
                return None
        try:
            value = Reduction(identity.get_object, identity.register(function).token) if graph else function
            pickler = JobPickler(self.context, None, False)
            body = pickler.encode_bytes(value)
        except (Exception, FeatureRequired):
            return None
        if pickler.definitions:
            return None
        templates = tuple(graph.templates.values()) if graph else ()
        return _Constant(
            function, entry, graph, entry.inline._replace(encoded=marshal.dumps((templates, body)))
        )

    def _is_current(self, constant: _Constant) -> bool:
        if constant.graph is None:
            return self._by_value == list_by_value_modules()
        is_valid = self._module_count == len(sys.modules) and self._by_value == list_by_value_modules()
        return is_valid and USE_CACHE and constant.graph.is_current()

    def _validate_graphs(self) -> None:
        """They depend on what is importable, and on which submodules there are."""
        if self._module_count == len(sys.modules) and self._by_value == list_by_value_modules():
            return
        self._last_constant = None
        self._module_count, self._by_value = len(sys.modules), list_by_value_modules()
        self.context.graphs.clear()
        for entry in list(self._entries.values()):
            entry.constant, entry.has_variables = None, False

    def encode_value(
        self,
        value: object,
        labels: Iterable[Labelled],
        *,
        use_cache: bool = True,
        is_for_state: bool = False,
        features: Feature = Feature.NONE,
        omitted_globals: set[GlobalName] | None = None,
        includes_owners: bool = False,
        keeps_memo: bool = False,
        attach: Attach | None = None,
        pickler_type: type[JobPickler] = JobPickler,
    ) -> tuple[Packet, JobPickler]:
        """`labels` names the parts, and is read only to explain a failure.

        A value `is_for_state` if it may outlive its job. Later jobs must then not overwrite its closures.
        """
        extra = self.context.owners_definitions if includes_owners else []
        while True:
            pickler = pickler_type(self.context, attach or self.attach, use_cache and USE_CACHE, features)
            pickler.keeps_memo = keeps_memo
            if is_for_state:
                pickler.is_for_state, pickler.identifies_closures = True, False
            if omitted_globals is not None:
                pickler.omitted_globals = omitted_globals
            try:
                if features is not Feature.NONE and Feature.DYNAMIC_GLOBALS in features:
                    body = pickler.encode(
                        Reduction(_get_last, Reduction(ownership.remove_leftover_globals), extra, value)
                    )
                else:
                    body = pickler.encode(Reduction(_get_last, extra, value) if extra else value)
            except FeatureRequired as required:
                features |= required.features
            except Exception as error:
                if not self._can_retry(pickler, error):
                    if Feature.FILTERED_GLOBALS in features or not self._can_pickle(value):
                        raise explain_failure(labels, self._can_pickle, error) from error
                    features |= Feature.FILTERED_GLOBALS
            else:
                if extra or not (pickler.uses_owned_globals and self.context.owners_definitions):
                    self._evict_graphs(pickler)
                    templates = tuple(pickler.templates.values())
                    return Packet(templates, body, pickler.shares, pickler.referenced_objects), pickler
                extra = self.context.owners_definitions

    def _evict_graphs(self, pickler: JobPickler) -> None:
        """Never those of the last job, which may need more than the limit."""
        graphs = self.context.graphs
        if len(graphs) > MAX_ENTRIES + len(pickler.definitions):
            for key in graphs.copy().keys() - pickler.definitions.keys():
                graphs.pop(key, None)

    def _can_retry(self, pickler: JobPickler, error: Exception) -> bool:
        return not isinstance(error, RecursionError | MemoryError) and add_substitutes(
            self.context, pickler.definitions.values(), pickler.omitted_globals.__contains__
        )

    def _can_pickle(self, value: object) -> bool:
        return can_pickle(RequiredPickler(self.context, self.attach), value)

    def encode_shared(self, value: object) -> Shared:
        packet, pickler = self.encode_value(
            value,
            [("the shared value", value)],
            use_cache=False,
            attach=partial(attach_read_only, self.attach),
            pickler_type=ReadOnlyPickler,
        )
        return Shared(packet, _select_persistent(pickler.definitions.values()))

    def encode_initializer(self, initializer: Callable[..., object], args: tuple[Any, ...]) -> Packet:
        """From now on, jobs leave out the globals that it makes the workers' own."""
        scanner = _InitializerScanner(self.context)
        can_pickle(scanner, (initializer, args))  # A failure is explained below.
        self.context.owned_globals.update(scanner.assigned, scanner.mutable)
        labels = _label_arguments(get_name(initializer), args, {}, initializer)
        omitted = scanner.assigned & scanner.unpicklable
        packet, pickler = self.encode_value(
            [initializer, args, {}], labels, use_cache=False, omitted_globals=omitted
        )
        self.context.owners_definitions = _select_persistent(
            each for each in pickler.definitions.values() if each is not initializer
        )
        return packet

    def _warn_of_large_globals(self, pickler: JobPickler) -> None:
        values = {
            name: value
            for definition in pickler.definitions.values()
            for name, value in RequiredPickler(self.context).read_state(definition)[GLOBALS].items()
            if self._large_globals[name] < HINT_AFTER_JOBS
        }
        for name, value in values.items():
            if (size := ShallowPickler(self.context, self.attach).measure_size(value)) >= HINT_BYTES:
                self._large_globals[name] += 1
                if self._large_globals[name] == HINT_AFTER_JOBS:
                    logging.getLogger("anyworker").warning(
                        "The global %r (%d MB) is copied for each job. To send it once, pass pool.share(%s) "
                        "as an argument.",
                        name,
                        size // 2**20,
                        name,
                    )


class _InitializerScanner(RequiredPickler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, b"".join)
        self.assigned: set[GlobalName] = set()
        self.mutable: set[GlobalName] = set()
        self.unpicklable: set[GlobalName] = set()

    def read_state(self, definition: Any) -> State:
        add_substitutes(self.context, [definition], lambda _: False)
        state, namespace = super().read_state(definition), id(definitions.get_namespace(definition))
        if type(definition) is FunctionType:
            self.assigned |= {
                (namespace, name) for name in analyze_code(definition.__code__).assigned_globals
            }
        for name, value in list(state[GLOBALS].items()):
            if is_mutable(value):
                self.mutable.add((namespace, name))
                if not can_pickle(ShallowPickler(self.context, b"".join), value):
                    self.unpicklable.add((namespace, name))
                    del state[GLOBALS][name]
        return state


def encode_internal_function(function: Callable[..., object], name: str) -> Function:
    """For anyworker's own functions, and partials of them that nothing changes."""
    return Function(marshal.dumps(((), Pickler().encode_bytes(function))), (), name, DurationEstimate())


def _dump_small_atoms(values: tuple[Any, ...]) -> bytes | None:
    """None for other values. A large one needs a `Pickler`, which passes it on without a copy."""
    for value in values:
        if type(value) not in ATOMS or value.__sizeof__() > LARGE_BYTES:
            return None
    return pickle.dumps(values, PROTOCOL)


def _get_last(*values: object) -> object:
    return values[-1]


def _select_persistent(copied: Iterable[Any]) -> list[Any]:
    """What later jobs must refresh. For an unnamed function that is only its globals, so a stub will do."""
    selected: dict[object, Any] = {}
    for each in copied:
        if type(each) is not FunctionType or identity.is_named(each):
            selected[id(each)] = each
        elif (
            definitions.read_state(each)[GLOBALS]
            and (key := (id(each.__code__), id(each.__globals__))) not in selected
        ):
            cells = tuple(CellType() for _ in each.__code__.co_freevars)
            selected[key] = FunctionType(each.__code__, each.__globals__, closure=cells)
    return list(selected.values())


def _label_arguments(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], function: object = None
) -> Iterable[Labelled]:
    if function is not None:
        yield name, function
    for pairs in enumerate(args, 1), kwargs.items():
        yield from ((f"argument {label!r} of {name}", value) for label, value in pairs)


def _get_code(function: Any) -> object:
    """What stays the same from one closure, partial or bound method to the next."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if type(function) is FunctionType:
        return function.__code__
    is_bound = not isinstance(getattr(function, "__self__", sys), type(sys))
    return function if hasattr(function, "__qualname__") and not is_bound else type(function)
