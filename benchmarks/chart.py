"""Draw the headline ratios that --json saved: python -m benchmarks.chart FIGURES.json > CHART.svg"""

import json
import sys
from html import escape
from math import log
from pathlib import Path

HEADLINES = {
    "cpython": ("CPython", "call await submit map array start cold sqlite-drain-64 redis-drain-64"),
    "browser": ("Chromium", "await submit map array start first-visit later-visit indexeddb-drain-64"),
}
WIDTH, LINE, BARS_LEFT, BARS_RIGHT = 760, 22, 390, 705
# Middle tones, as an image cannot tell whether the page behind it is light or dark.
INK, FASTER, SLOWER = "#737b85", "#2f81d7", "#cf6a1f"


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words.replace("`", ""))}</text>'


def chart(rows):
    found = {(row["runtime"], row["name"]): row for row in rows}
    groups = {
        heading: [found[runtime, name] for name in names.split() if (runtime, name) in found]
        for runtime, (heading, names) in HEADLINES.items()
    }
    logs = [log(row["ratio"]) for group in groups.values() for row in group]
    if not logs:
        sys.exit("That file has none of the headline rows.")
    low, high = min(0, *logs), max(log(2), *logs)

    def x_of(ratio):
        return BARS_LEFT + (log(ratio) - low) / (high - low) * (BARS_RIGHT - BARS_LEFT)

    title, even, y = "Times as fast as the best peer (log scale)", x_of(1), LINE
    parts = [text(WIDTH - 8, y, title, 'text-anchor="end"')]
    for heading, group in groups.items():
        if group:
            parts.append(text(8, y := y + LINE, heading, 'font-weight="bold"'))
        for row in group:
            y, ratio = y + LINE, row["ratio"]
            left, right = sorted([even, x_of(ratio)])
            colour = FASTER if ratio >= 1 else SLOWER
            parts += [
                text(20, y, row["title"]),
                f'<rect x="{left:.1f}" y="{y - 12}" width="{right - left:.1f}" height="15" fill="{colour}"/>',
                text(right + 6, y, f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1 else 2}f}x"),
            ]
    parts.append(f'<path d="M{even:.1f} {2 * LINE}V{y + 8}" stroke="{INK}"/>')
    parts.append(text(even, y + LINE, "1x", 'text-anchor="middle"'))
    size = f'viewBox="0 0 {WIDTH} {y + LINE + 8}" width="{WIDTH}"'
    style = f'font-family="sans-serif" font-size="14" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}><title>{title}</title>'
    return "\n".join([opening, *parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(chart(json.loads(Path(sys.argv[1]).read_text())["rows"]))
