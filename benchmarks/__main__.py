"""Measure anyworker against its peers. Tables go to stdout, and every contestant's figure to stderr."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.hosts.pages import open_pages
from benchmarks.hosts.processes import open_processes
from benchmarks.measure import measure
from benchmarks.report import hardware, report, summary
from benchmarks.result import Result
from benchmarks.rows import all_rows

HOSTS = {"cpython": ("CPython", open_processes), "browser": ("Chromium, no special headers", open_pages)}


def log(result: Result) -> None:
    for name, values in result.figures.items():
        peak = f"peak {result.peak_mb[name]:,.0f} MB" if name in result.peak_mb else ""
        print(f"  {name:44}{summary(result.row, values):30}{peak}".rstrip(), file=sys.stderr)


def main() -> None:
    rows = all_rows()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("runtime", nargs="?", choices=HOSTS, help="default: both")
    parser.add_argument("--only", action="append", choices=sorted({row.name for row in rows}))
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contestant (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, for benchmarks.chart")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = [row for row in rows if options.runtime in (None, row.runtime)]
    rows = [row for row in rows if not options.only or row.name in options.only]
    if not rows:
        parser.error(f"{options.runtime} has no row named {' or '.join(options.only)}")

    saved = {"hardware": hardware(), "rounds": options.rounds, "versions": {}, "rows": []}
    for runtime, (heading, open_host) in HOSTS.items():
        if chosen := [row for row in rows if row.runtime == runtime]:
            results: list[Result] = []
            with open_host() as (host, versions):
                for row in chosen:
                    print(f"{runtime} {row.name}", file=sys.stderr)
                    for result in measure(row, host, options.rounds):
                        results.append(result)
                        log(result)
                        saved["rows"].append(result.as_json())
                    if options.json:  # After each row, so that a failure later on loses nothing.
                        saved["versions"] |= versions
                        options.json.write_text(json.dumps(saved, indent=1))
            print(f"\n### {heading}\n\n{report(results, versions, options.rounds)}\n", flush=True)


if __name__ == "__main__":
    main()
