"""A value that is sent to each worker once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

from anyworker.serialization.buffers import Body

_numbers = count()

# In a worker: each value, or the error that decoding it raised.
received: dict[int, tuple[Any, BaseException | None]] = {}


@dataclass(slots=True)
class Packet:
    """An encoded value, and what a worker must have before it decodes that."""

    templates: tuple[bytes, ...]
    body: Body
    shares: Sequence["Shared"]
    referenced_objects: Sequence[object] = ()  # Classes and functions that the result may refer to.


class Shared:
    """The handle that `Pool.share` returns. The workers' copies are freed when it is."""

    def __init__(
        self, packet: Packet, definitions: Sequence[object] = (), is_map_context: bool = False
    ) -> None:
        self.number = next(_numbers)
        self.packet = packet
        self.definitions = definitions  # These go with each job, so that their state is current.
        self.is_map_context = is_map_context

    def __repr__(self) -> str:
        return f"<Shared value of {len(self.packet.body):,} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a shared value can go only to a pool's jobs")


def get_shared_value(number: int, *_definitions: object) -> Any:
    value, error = received[number]
    if error:
        raise error.with_traceback(None)
    return value
