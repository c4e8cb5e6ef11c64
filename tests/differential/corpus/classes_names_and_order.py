from tests.differential.calls import submit


class Outer:
    """Documented."""

    zebra: int = 1
    apple: str = "a"

    class Inner:
        __private = 1


def create_class():
    class Local(Outer):
        pass

    return Local


def describe_class(cls):
    attributes = [name for name in vars(cls) if not name.startswith("__")]
    return repr(cls), cls.__name__, cls.__doc__, attributes, cls.__annotations__


for cls in Outer, Outer.Inner, create_class():
    submit(describe_class, cls)
