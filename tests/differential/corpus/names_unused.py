from tests.differential.calls import submit

# A generator cannot be copied. No job uses this global: `stream` below is an attribute or a local.
stream = (number for number in range(3))


class Reader:
    def __init__(self):
        self.stream = [1]


def read_local(stream):
    return lambda: stream


submit(lambda: Reader().stream)
submit(lambda: read_local(2)())  # noqa: PLW0108
