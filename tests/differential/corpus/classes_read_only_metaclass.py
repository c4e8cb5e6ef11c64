from tests.differential.calls import submit


class ReadOnly(type):
    def __setattr__(cls, name, value):
        raise AttributeError(f"{name} is read-only")


class Limits(metaclass=ReadOnly):
    maximum = 3


submit(lambda: Limits.maximum)
submit(setattr, Limits, "maximum", 4, catch=AttributeError)
