"""Turn figures into Markdown."""

import os
import platform
from pathlib import Path
from statistics import median

from benchmarks.result import Result
from benchmarks.row import CEILING, OURS, WORKERS, Row


def report(results: list[Result], versions: dict[str, str], rounds: int) -> str:
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return "\n".join(
        [
            f"| Work | {OURS} | Best peer | Its figure | Ratio | Goal | Bare transport | Peak MB of each |",
            "|---|--:|---|--:|--:|---|--:|--:|",
            *map(compare, results),
            "",
            (
                f"Pools have {WORKERS} workers. Medians of {rounds} interleaved runs after a warm-up, "
                f"± half their range. A ratio above 1 favours {OURS}."
            ),
            f"{software}. {hardware()}.",
        ]
    )


def compare(result: Result) -> str:
    row, figures, peer = result.row, result.figures, result.best_peer
    cells = (
        row.title,
        summary(row, figures[OURS]),
        peer,
        summary(row, figures[peer]),
        f"{result.ratio:.2f}x",
        format_goal(result),
        summary(row, figures[CEILING]) if CEILING in figures else "",
        " / ".join(f"{result.peak_mb[name]:,.0f}" for name in (OURS, peer) if name in result.peak_mb),
    )
    return f"| {' | '.join(cells)} |"


def format_goal(result: Result) -> str:
    row = result.row
    if row.budget is not None:
        goal, met = f"under {row.budget:g} {row.unit}", median(result.figures[OURS]) < row.budget
    elif row.goal is not None:
        goal, met = f"{row.goal:g}x", result.ratio >= row.goal
    else:
        return "none"
    return f"{goal}, {'met' if met else '**missed**'}"


def summary(row: Row, values: list[float]) -> str:
    middle = median(values)
    number = f"{float(f'{middle:.3g}'):,.0f}" if middle >= 100 else f"{middle:.3g}"
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 else ""
    return f"{number} {row.unit}{spread}"


def hardware() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{next(models, platform.processor() or platform.machine())}, {cores} cores, {platform.system()}"
