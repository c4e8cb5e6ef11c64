"""Time a block."""

import gc
from time import perf_counter
from typing import Self


class Stopwatch:
    seconds: float

    def __enter__(self) -> Self:
        gc.collect()  # The last run's garbage is not this run's cost.
        self._started = perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = perf_counter() - self._started
