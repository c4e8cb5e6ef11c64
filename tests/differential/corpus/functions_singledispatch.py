import functools

from tests.differential.calls import submit


class Shape:
    pass


@functools.singledispatch
def describe_value(value):
    return "object"


class Formatter:
    @functools.singledispatchmethod
    def format_value(self, value):
        return "object"

    @format_value.register
    def _(self, value: Shape):
        return "shape"


submit(describe_value, Shape())
describe_value.register(Shape, lambda value: "shape")
submit(describe_value, Shape())
submit(lambda: (Formatter().format_value(Shape()), Formatter().format_value(1)))
