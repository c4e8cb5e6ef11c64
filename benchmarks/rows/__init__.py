"""Each module here lists its rows in `ROWS`. All load on both runtimes, so peers are imported where used."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.row import Figures, Row


def all_rows() -> list[Row]:
    return [row for found in iter_modules(__path__) for row in import_module(f"{__name__}.{found.name}").ROWS]


def start_trial(runtime: str, name: str, contestant: str) -> Figures:
    (row,) = (row for row in all_rows() if (row.runtime, row.name) == (runtime, name))
    return row.trials[contestant]()
