import dataclasses
import enum
import json

from tests.differential.calls import submit


class Level(enum.IntEnum):
    LOW = 1


class Method(enum.StrEnum):
    GET = enum.auto()


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    height: int


class Paper(Size, enum.Enum):
    SMALL = 1, 2


class Described(enum.Enum):
    def describe_member(self):
        return self.name.title()


Direction = Described("Direction", "NORTH SOUTH")
submit(lambda: (json.dumps([Level.LOW, Method.GET]), Level.LOW + 1, Method("get").upper(), f"{Method.GET}"))
submit(lambda paper: (paper.width, paper is Paper.SMALL, isinstance(paper, Size)), Paper.SMALL)
submit(Direction.SOUTH.describe_member)
