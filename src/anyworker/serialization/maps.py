"""Encoding the function and the items of one `map` or `stream`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any

from anyworker.errors import SerializationError
from anyworker.serialization import decoder, identity
from anyworker.serialization.buffers import ATOMS
from anyworker.serialization.constants import is_mutable
from anyworker.serialization.encoder import Encoder
from anyworker.serialization.items import PICKLED_TYPES, capture_value, restore_value
from anyworker.serialization.job_pickler import Feature, FeatureRequired, JobPickler, RequiredPickler
from anyworker.serialization.pickler import Pickler, can_pickle
from anyworker.serialization.reducers import Reduction
from anyworker.serialization.shared import Packet, Shared

MAX_CHUNK_BYTES = 8 * 2**20
MAX_ITEM_CONTEXTS = 256
DUPLICATION_CHECK_BYTES = 32 * 2**20


class _ItemPickler(JobPickler):
    """Leaves classes and named functions to a context, which each worker gets once."""

    def __init__(self, encoder: Encoder, features: Feature = Feature.NONE) -> None:
        super().__init__(encoder.context, b"".join, False, features)
        self.referenced: dict[int, Any] = {}

    def reduce_definition(self, definition: Any) -> Any:
        if id(definition) not in self.referenced:
            if not isinstance(definition, type) and not (
                type(definition) is FunctionType and identity.is_named(definition)
            ):
                return super().reduce_definition(definition)
            self.referenced[id(definition)] = definition
        return identity.get_object, (identity.register(definition).token,)


class MapEncoder:
    """A *context* is a shared value with the function, or with definitions that the items refer to."""

    def __init__(
        self,
        encoder: Encoder,
        function: Callable[..., object],
        track_share: Callable[[Shared], object],
        unpacks_items: bool,
    ) -> None:
        """With `unpacks_items`, each item is a tuple of arguments."""
        self._unpacks_items = unpacks_items
        self._encoder = encoder
        self._track_share = track_share
        self._callable = partial(_call_with_arguments, function) if unpacks_items else function
        self._function = self.function = encoder.get_function(function)
        self._context: Shared | None = None  # Of the function, unless that has no variables.
        self._features = Feature.NONE
        self._covered: dict[int, Any] = {}  # The definitions in that context.
        self._item_contexts: dict[int, tuple[object, Shared]] = {}  # By the id of a definition in it.
        self._mutable: dict[int, object] = {}
        self._pickler = _ItemPickler(encoder)
        self.has_failures = False
        if unpacks_items or not self.function.encoded:
            self._add_function(self._callable)

    def _add_function(self, function: Callable[..., object]) -> None:
        self._context, pickler = self._create_context(function, self.function.name)
        self._features, self._covered = pickler.features, pickler.definitions
        self._mutable = _find_mutable(pickler.memo.copy())
        self.function = self._function._replace(encoded=b"", shares=[self._context])

    def _create_context(self, value: object, label: str) -> tuple[Shared, JobPickler]:
        features = self._features & Feature.SUBCLASSES
        packet, pickler = self._encoder.encode_value(
            value, [(label, value)], features=features, keeps_memo=True
        )
        self._track_share(share := Shared(packet, is_map_context=True))
        return share, pickler

    def index_if_aliased(self, items: Sequence[Any]) -> Sequence[Any]:
        """If the items have objects in common with the function's globals, they must be one pickle."""
        if self._mutable and not self._are_atoms(items):
            scanner = _ItemPickler(self._encoder, ~Feature.SUBCLASSES)
            if can_pickle(scanner, items) and not self._mutable.keys().isdisjoint(scanner.memo.copy()):
                items = self._index_items(items)
        self._mutable = {}
        return items

    def _are_atoms(self, items: Sequence[Any]) -> bool:
        if type(items) is range:
            return True
        return ATOMS.issuperset(map(type, chain.from_iterable(items) if self._unpacks_items else items))

    def _index_items(self, items: Sequence[Any]) -> range:
        self._add_function(partial(_call_with_item, self._callable, items))
        return range(len(items))

    def capture_items(self, start: int, items: Sequence[Any], is_whole_input: bool = False) -> Sequence[Any]:
        """An item that cannot be encoded is replaced by its `SerializationError`."""
        if self._are_atoms(items):
            return items
        captured: list[Any] = []
        size, check_size = 0, DUPLICATION_CHECK_BYTES
        encode = self._pickler.encode_bytes
        for item in items:
            try:
                value = capture_value(item, encode)
            except (Exception, FeatureRequired):
                value = self._capture_alone(start + len(captured), item)
            captured.append(value)
            if (
                is_whole_input
                and type(value) in PICKLED_TYPES
                and (size := size + memoryview(value).nbytes) > check_size
            ):
                check_size *= 8
                if self._is_duplicated(items, len(captured), size):
                    return self._index_items(items)
        self._add_referenced(start, items, captured)
        return captured

    def _is_duplicated(self, items: Sequence[Any], count: int, size: int) -> bool:
        """Whether the first items hold one large object, of which each has made its own copy."""
        try:
            is_small = _ItemPickler(self._encoder, ~Feature.SUBCLASSES).measure_size(items[:count]) < size / 4
        except (Exception, FeatureRequired):
            return False
        return is_small and can_pickle(RequiredPickler(self._encoder.context, b"".join), items)

    def _capture_alone(self, index: int, item: Any) -> Any:
        arguments = enumerate(item if self._unpacks_items else [item], 1)
        labels = [(f"argument {number} of {self.get_label(index, 1)}", each) for number, each in arguments]
        try:
            packet = self._encoder.encode_value(item, labels, use_cache=False, attach=b"".join)[0]
        except SerializationError as error:
            self.has_failures = True
            return error
        self._pickler.shares += packet.shares
        assert isinstance(packet.body, bytes)
        return bytearray(packet.body)

    def _add_referenced(self, start: int, items: Sequence[Any], captured: list[Any]) -> None:
        pickler = self._pickler
        if pickler.uses_owned_globals:
            pickler.referenced |= {id(each): each for each in self._encoder.context.owners_definitions}
        referenced = {key: each for key, each in pickler.referenced.items() if key not in self._covered}
        pickler.referenced.clear()
        pickler.definitions.clear()
        pickler.referenced_objects.clear()
        if len(self._item_contexts) > MAX_ITEM_CONTEXTS:
            self._item_contexts.clear()
        try:
            if new := [each for key, each in referenced.items() if key not in self._item_contexts]:
                if not self._context:
                    self._add_function(self._callable)
                context = self._create_context(new, "the items' classes and functions")[0]
                self._item_contexts |= {id(each): (each, context) for each in new}
        except SerializationError:  # Only the items that refer to the one at fault fail.
            captured[:] = [self._capture_alone(index, item) for index, item in enumerate(items, start)]
        else:
            pickler.shares += [self._item_contexts[key][1] for key in referenced]

    def take_shares(self) -> list[Shared]:
        """Those that the items captured since the last call refer to."""
        shares, self._pickler.shares = list(dict.fromkeys(self._pickler.shares)), []
        return shares

    def encode_chunk(self, items: Sequence[Any], shares: Sequence[Shared]) -> Packet | None:
        """None if the items are too large for one job. A single one is encoded as an ordinary call."""
        values: Any = items
        if len(items) == 1:
            values = (Reduction(restore_value, items[0]) if type(items[0]) in PICKLED_TYPES else items[0],)
        if context := self._context:
            numbers = [each.number for each in shares if each.is_map_context and each is not context]
            values = [Reduction(decoder.enter_map_contexts, *numbers, context.number), values, {}]
        elif len(items) > 1:
            values = [values, {}]
        try:
            body = Pickler(self._encoder.attach if len(items) == 1 else self._attach_chunk).encode(values)
        except OverflowError:
            return None
        return Packet((), body, shares)

    def _attach_chunk(self, pieces: Sequence[Any]) -> Any:
        if sum(map(len, pieces)) > MAX_CHUNK_BYTES:
            raise OverflowError
        return self._encoder.attach(pieces)

    def release_contexts(self) -> None:
        """When the map has ended, so that workers free them without waiting for a garbage collection."""
        self._context, self.function = None, self._function
        self._item_contexts.clear()

    def get_label(self, start: int, count: int) -> str:
        name = self.function.name
        return f"{name} (item {start})" if count == 1 else f"{name} (items {start} to {start + count - 1})"


def _call_with_item(function: Callable[[Any], Any], items: Sequence[Any], index: int) -> Any:
    return function(items[index])


def _call_with_arguments(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _find_mutable(memo: dict[int, tuple[int, object]]) -> dict[int, object]:
    """The pickled objects of which a job could tell a copy from the original."""
    return {
        key: value
        for key, (_, value) in memo.items()
        if (type(value).__hash__ is None or type(value).__eq__ is object.__eq__) and is_mutable(value)
    }
