"""What a row of the speed table is."""

from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

WORKERS = 2
OURS = "anyworker"
CEILING = "bare transport"  # A plain loop with no error handling: a limit, not a peer.
FREE_THREADED = "ThreadPoolExecutor (free-threaded)"  # It runs in the interpreter that build.sh provides.
PYSCRIPT, COMLINK, PLAIN_WORKER = "PyScript workers", "Comlink over Pyodide", "plain Pyodide worker"
COMLINK_IN_SEQUENCE = "Comlink, started after the page's Pyodide"
STOCK_PYODIDE_PEERS = (
    PYSCRIPT,
    COMLINK,
    COMLINK_IN_SEQUENCE,
    PLAIN_WORKER,
)  # Ours has bytecode; theirs has none.
RUNTIMES = ("cpython", "browser")

Figures = Generator[float, None, None] | AsyncGenerator[float, None]
# A trial sets up, then yields one checked figure each time it is resumed, and cleans up when closed.
# In a browser it has to be an async generator.
Trial = Callable[[], Figures]


@dataclass(frozen=True)
class Row:
    name: str
    runtime: str
    title: str
    unit: str  # More is better for a rate, which ends in "/s"; otherwise less is.
    trials: Mapping[str, Trial | None]  # By contestant; all but OURS and CEILING are peers.
    goal: float | None = None  # How many times better than the best peer; None only reports.
    repeat: bool = True  # False for a figure that a process can give only once, such as its peak memory.
    on_disk: bool = False  # A page gets a real profile. Otherwise its IndexedDB is in memory.
    is_isolated: bool = False  # A page is served with COOP and COEP headers.
    service: Callable[[], AbstractContextManager[object]] = nullcontext  # Open while the contestants run.
    budget: float | None = None  # A goal for our own figure, which must stay under it.
    second: tuple[str, str] | None = None  # Title and unit of another figure; the trials then yield pairs.
    # Each figure is from a new page load. Where a contestant's trial is None, page/cold_start.mjs runs it.
    visit: Literal["first", "later"] | None = None
    uses_stock_pyodide: bool = False  # For anyworker too.
    # The trial yields its worker count, and the figure is Chromium's growth in MB for each added worker.
    measures_memory: bool = False

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")


def for_each(trial: Callable[[Any], Figures], contestants: Mapping[str, Any]) -> dict[str, Trial]:
    return {name: partial(trial, contestant) for name, contestant in contestants.items()}


def check(correct: object) -> None:
    if not correct:
        raise AssertionError("A timed result was wrong.")
