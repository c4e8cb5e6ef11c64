"""Run a row's contestants in turn, each in a process or page of its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from benchmarks.result import Result
from benchmarks.row import Row

# Opens a contestant's trial somewhere isolated. The function that it gives fetches the next figure,
# with the contestant's peak memory in MB if that is known.
Host = Callable[[Row, str], AbstractContextManager[Callable[[], tuple[Any, float | None]]]]


def measure(row: Row, host: Host, rounds: int) -> list[Result]:
    names = list(row.trials)
    figures: dict[str, list[Any]] = {name: [] for name in names}
    peaks: dict[str, float] = {}
    with row.service(), ExitStack() as stack:
        run = {name: stack.enter_context(host(row, name)) for name in names}
        for name in names if row.repeat else ():
            run[name]()  # Warm-up.
        for _ in range(rounds if row.repeat else 1):
            for name in names:
                figure, peak = run[name]()
                figures[name].append(figure)
                if peak:
                    peaks[name] = max(peak, peaks.get(name, 0))
            names.append(names.pop(0))  # So that drift falls on all alike.
    if not row.second:
        return [Result(row, figures, peaks)]
    second = replace(row, title=row.second[0], unit=row.second[1])
    return [
        Result(each, {name: [pair[side] for pair in pairs] for name, pairs in figures.items()}, peaks)
        for side, each in enumerate([row, second])
    ]
