import dataclasses

from tests.differential.calls import submit


@dataclasses.dataclass(frozen=True, slots=True)
class Position:
    x: int
    y: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Marker(Position):
    label: str = "m"


Dynamic = dataclasses.make_dataclass("Dynamic", [("value", int, 3)])
names = {Position(0): "origin"}


def describe_position(position):
    match position:
        case Position(x, y):
            return x, y, names.get(position), hasattr(position, "__dict__"), repr(position)


submit(describe_position, Position(0))
submit(describe_position, Marker(1))
submit(setattr, Position(1), "x", 2, catch=dataclasses.FrozenInstanceError)
submit(Marker, 1, observe=lambda marker: marker == Marker(1))
submit(lambda: repr(Dynamic()))
