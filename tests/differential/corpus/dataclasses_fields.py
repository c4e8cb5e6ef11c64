import dataclasses
from typing import ClassVar

from tests.differential.calls import submit


@dataclasses.dataclass(order=True)
class Order:
    number: int
    lines: list = dataclasses.field(default_factory=lambda: [default_line], metadata={"unit": "kg"})
    discount: dataclasses.InitVar[int] = 0
    currency: ClassVar[str] = "EUR"
    _: dataclasses.KW_ONLY
    note: str = ""

    def __post_init__(self, discount):
        self.number -= discount


def describe_fields():
    missing = dataclasses.MISSING
    return [
        (field.name, field.default is missing, field.default_factory is missing, dict(field.metadata))
        for field in dataclasses.fields(Order)
    ]


for default_line in "ab":  # noqa: B007
    submit(lambda: dataclasses.asdict(Order(5, discount=1)))
submit(describe_fields)
submit(lambda order: (dataclasses.replace(order, note="n", discount=0), order < Order(9)), Order(1))
submit(Order, 1, observe=lambda order: order == Order(1))
