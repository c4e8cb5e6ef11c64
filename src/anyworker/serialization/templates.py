"""The cache. A *template* is the pickled constant part of one definition's state.

The other slots, the *variables*, go in each job's own pickle, which keeps their aliases. A fingerprint on
each side shows whether the constants are still those of the template.
"""

import pickle
from collections import deque
from collections.abc import Callable, Collection
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from anyworker.serialization import definitions, identity
from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.constants import Fingerprint, Getter, create_getter, find_mutable_parts
from anyworker.serialization.definitions import GLOBALS, MEMBERS, Slot, State
from anyworker.serialization.pickler import Pickler
from anyworker.serialization.reducers import Reduction, ignore_state

MAX_INSTALLED = 2048


class Variable(NamedTuple):
    token: str  # Of the definition.
    table: int
    key: Any
    value: object


class _TemplatePickler(Pickler):
    shares_cells = False

    def __init__(self) -> None:
        super().__init__()
        self.dependencies: list[Any] = []

    def reduce_definition(self, definition: Any) -> Any:
        self.dependencies.append(definition)
        return identity.get_object, (identity.register(definition).token,)

    def get_function_token(self, function: FunctionType) -> str:
        return super().get_function_token(function) or identity.register(function).token


class Graph:
    """In the caller: the templates of one definition, and of all that its constants refer to."""

    def __init__(self, root: Any, read_state: Callable[[Any], State], older: "Graph | None") -> None:
        self.definitions: dict[int, Any] = {}
        self.templates: dict[int, bytes] = {}  # By id. A class comes after its bases.
        self._fingerprint = Fingerprint()
        self.is_current: Callable[[], bool] = self._fingerprint.is_current
        self._constants: dict[tuple[int, Slot], object] = {}
        self._volatile: set[tuple[int, Slot]] = older._volatile if older else set()
        self._getters: list[tuple[bool, str, int, Any, Getter]] = []
        pending = deque([root])
        while pending:
            self._add_definition(pending.popleft(), read_state, older._constants if older else {}, pending)
        self._getters.reverse()
        self._getters.sort(key=lambda each: each[0])  # Dependencies first, and classes before functions.

    def _add_definition(
        self,
        definition: Any,
        read_state: Callable[[Any], State],
        older: dict[tuple[int, Slot], object],
        pending: deque[Any],
    ) -> None:
        if id(definition) in self.definitions:
            return
        self.definitions[id(definition)] = definition
        pickler = _TemplatePickler()
        skeleton = pickler.encode_bytes(pickler.reduce_skeleton(definition))
        for base in pickler.dependencies:
            self._add_definition(base, read_state, older, pending)
        state = read_state(definition)
        constants: State = {}, {}, {}, {}
        getters = []
        for table, slots in enumerate(state):
            for key, value in slots.items():
                name = id(definition), (table, key)
                if table != definitions.ATTRIBUTES and older.get(name, value) is not value:
                    self._volatile.add(name)  # Such as a loop's counter, which would void every template.
                if name in self._volatile or find_mutable_parts(value, (table, key)) is None:
                    getters.append((table, key, create_getter(definition, (table, key), value)))
                else:
                    self._constants[name] = constants[table][key] = value
        variables = [(table, key) for table, key, _ in getters]
        self._fingerprint.add_definition(definition, state, set(variables))
        self.templates[id(definition)] = pickle.dumps((skeleton, pickler.encode_bytes(constants), variables))
        pending += pickler.dependencies
        is_function = type(definition) is FunctionType and "." not in definition.__qualname__
        self._getters += [(is_function, identity.register(definition).token, *each) for each in getters]

    def read_variables(self) -> list[Variable] | None:
        """None if the graph is outdated."""
        if not self._fingerprint.is_current():
            return None
        try:
            return [Variable(token, table, key, getter()) for _, token, table, key, getter in self._getters]
        except (AttributeError, LookupError, ValueError):  # One was deleted.
            return None


def reduce_graph(token: str, variables: list[Variable]) -> Any:
    """Instances are written last and one by one: decoding one runs methods that may read other slots."""
    plain, others = [], []
    for variable in variables:
        if _is_plain_data(variable.value):
            plain.append(tuple(variable))
        else:
            others.append(Reduction(load_definition, token, [tuple(variable)]))
    reduced = load_definition, (token, plain)
    return (*reduced, others, None, None, ignore_state) if others else reduced


def _is_plain_data(value: Any) -> bool:
    """Judged by its first elements."""
    if type(value) not in (dict, list, set, tuple):
        return type(value) in ATOMS or identity.is_importable(type(value))
    kinds = set(map(type, islice(value.values() if type(value) is dict else value, 8)))
    return kinds <= ATOMS or all(map(identity.is_importable, kinds))


def load_definition(root_token: str, variables: list[tuple[str, int, Any, object]]) -> Any:
    for token, table, key, value in variables:
        definitions.write_slot(identity.get_object(token), (table, key), value)
    return identity.get_object(root_token)


class _Installation:
    """In a worker: a template and its definition."""

    def __init__(self, template: bytes) -> None:
        self._skeleton, self._constants, self._variables = pickle.loads(template)
        self.fingerprint: Fingerprint | None = None

    def create_skeleton(self) -> None:
        create, args = pickle.loads(self._skeleton)
        self._definition = create(*args)

    def write_constants(self) -> None:
        state = pickle.loads(self._constants)
        current = vars(self._definition)
        state[MEMBERS].update({key: current.get(key) for table, key in self._variables if table == MEMBERS})
        self._absent = state[definitions.ATTRIBUTES].get("absent", ())
        self._global_names = list(state[GLOBALS])
        definitions.write_callers_state(self._definition, state)

    def update_fingerprint(self) -> None:
        state = definitions.read_state(self._definition)
        namespace = definitions.get_namespace(self._definition)
        owned = definitions.owned_globals.get(id(namespace), ())
        state[GLOBALS].clear()
        state[GLOBALS].update({name: namespace[name] for name in self._global_names if name in namespace})
        state[definitions.ATTRIBUTES]["absent"] = tuple(name for name in self._absent if name not in owned)
        skipped = {*self._variables, *identity.register(self._definition).owned_slots}
        for table, key in skipped:
            state[table].pop(key, None)
        self.constants = self._definition, state
        self.fingerprint = Fingerprint()
        self.fingerprint.add_definition(
            self._definition, state, skipped | {(GLOBALS, name) for name in owned}
        )


_installed: dict[bytes, _Installation] = {}


def find_changed(templates: Collection[bytes]) -> list[tuple[Any, State]]:
    """The definitions whose constants a job has changed, each with the constants that it had before."""
    installations = [_installed[template] for template in templates]
    return [
        each.constants for each in installations if each.fingerprint and not each.fingerprint.is_current()
    ]


def install_templates(templates: Collection[bytes]) -> None:
    """Give each definition its template's constants, whatever earlier jobs did to it."""
    outdated = []
    for template in templates:
        if (installation := _installed.get(template)) is None:
            installation = _installed[template] = _Installation(template)
        if not (installation.fingerprint and installation.fingerprint.is_current()):
            outdated.append(installation)
    if not outdated:
        return
    for installation in outdated:
        installation.fingerprint = None
        installation.create_skeleton()
    for installation in outdated:
        installation.write_constants()
    for template in templates:  # All of them, since two may have the same global.
        _installed[template] = installation = _installed.pop(template)
        installation.update_fingerprint()
    for template in list(_installed)[: -max(MAX_INSTALLED, len(templates))]:
        del _installed[template]
