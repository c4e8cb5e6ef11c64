"""How long a function's jobs take, which decides how many are sent at once."""

from math import inf


class DurationEstimate:
    """A moving average. It is infinite until a job has run."""

    __slots__ = ("seconds",)

    def __init__(self, seconds: float = inf) -> None:
        self.seconds = seconds
