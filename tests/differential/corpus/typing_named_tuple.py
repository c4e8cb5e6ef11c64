from typing import Generic, NamedTuple, TypeVar, get_type_hints

from tests.differential.calls import submit

T = TypeVar("T")


class Row(NamedTuple):
    """One row."""

    name: str
    count: int = 1

    def get_weight(self):
        return self.count * unit_weight


class Tagged(NamedTuple, Generic[T]):
    value: T


Span = NamedTuple("Span", [("start", int)])  # noqa: UP014
for unit_weight in 2, 3:  # noqa: B007
    submit(Row("a", 2).get_weight)
submit(lambda: (Row._fields, Row._field_defaults, Row.__doc__, get_type_hints(Row)))
submit(Row, "b", observe=lambda row: (row, type(row) is Row))
submit(lambda span: (Tagged[int](1), span._asdict()), Span(1))
