"""A row's figures, and how ours compare."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.row import CEILING, OURS, Row


@dataclass(frozen=True)
class Result:
    row: Row
    figures: dict[str, list[float]]  # By contestant.
    peak_mb: dict[str, float]

    @property
    def best_peer(self) -> str:
        peers = [name for name in self.figures if name not in (OURS, CEILING)]
        return (max if self.row.is_rate else min)(peers, key=lambda name: median(self.figures[name]))

    @property
    def ratio(self) -> float:
        ours, theirs = median(self.figures[OURS]), median(self.figures[self.best_peer])
        return ours / theirs if self.row.is_rate else theirs / ours

    def as_json(self) -> dict[str, Any]:
        row = {key: getattr(self.row, key) for key in ("runtime", "name", "title", "unit", "goal", "budget")}
        outcome = ("best_peer", "ratio", "figures", "peak_mb")
        return row | {key: getattr(self, key) for key in outcome}
