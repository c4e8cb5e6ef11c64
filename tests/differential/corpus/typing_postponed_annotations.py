from __future__ import annotations

import dataclasses
import typing
from fractions import Fraction

from tests.differential.calls import submit


@dataclasses.dataclass
class Tree:
    weight: Fraction
    children: list[Tree] = dataclasses.field(default_factory=list)
    depth: typing.ClassVar[int] = 0


def measure_tree(tree: Tree, unit: Unit) -> Fraction | None:
    return None


for Unit in int, str:  # noqa: B007
    submit(lambda: repr(typing.get_type_hints(measure_tree)))
submit(lambda: repr(typing.get_type_hints(Tree)))
submit(lambda: (measure_tree.__annotations__, [field.name for field in dataclasses.fields(Tree)]))
