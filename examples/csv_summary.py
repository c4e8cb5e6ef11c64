"""Summarize each column of a large CSV file with numpy, on every core. The first row names the columns.

Each job opens the file by path and reads one chunk.
This script runs on CPython and, in a browser, on Pyodide.
"""

import argparse
import asyncio
import csv
import io
import math
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

import anyworker as aw

CHUNK_LENGTH = 2**20  # In characters. A job's memory depends on this, and not on the size of the file.
MAX_RECORD_LENGTH = 2**20
DETECTION_LENGTH = 2**16
DELIMITERS = ",;\t|"
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null"}
THOUSANDS_WITH_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
OUTPUT_HEADER = ["column", "values", "missing", "min", "max", "mean", "std", "note"]


class InputError(Exception):
    """The file cannot be read as CSV with the given options."""


class Source(NamedTuple):
    path: Path
    encoding: str = "utf-8-sig"  # UTF-8, with or without a byte order mark.
    delimiter: str = ""  # Detected if empty.
    decimal: str = ""  # If empty, a point, except where that is ambiguous.


class Chunk(NamedTuple):
    """Whole records. `start` and `end` are values of `tell()`."""

    start: int
    end: int
    length: int
    first_line: int
    line_count: int
    end_fraction: float


class Statistics(NamedTuple):
    value_count: int = 0
    missing_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    mean: float = 0.0
    squared_deviations: float = 0.0
    note: str = ""  # Why the column is not numeric. Statistics of only some of its values would mislead.


@contextmanager
def open_source(source: Source) -> Iterator[TextIO]:
    try:
        with source.path.open(encoding=source.encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"The file is not valid {source.encoding.removesuffix('-sig')} text. Set the encoding option: "
            "spreadsheets also save CSV as windows-1252 or utf-16."
        ) from error


def detect_delimiter(source: Source) -> str:
    """The delimiter that splits the first records into the most fields."""
    with open_source(source) as file:
        sample = file.read(DETECTION_LENGTH)
    scores = {}
    for delimiter in DELIMITERS:
        rows = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
        try:
            field_counts = [len(row) for row in islice(rows, 20) if "".join(row).strip()] or [0]
        except csv.Error:
            field_counts = [0]
        scores[delimiter] = min(field_counts), max(field_counts)
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second] and scores[best][0] > 1:
        raise InputError(f"The delimiter could be {best!r} or {second!r}. Set the delimiter option.")
    return best


def find_chunk(source: Source, start: int, first_line: int) -> Chunk:
    """Ends at a line break outside quotes. A regular expression finds that much faster than a parser."""
    quoted_field = re.compile(rf'"(?<![^{re.escape(source.delimiter)}\r\n]")(?:[^"]++|"")*+("|\Z)')
    with open_source(source) as file:
        file.seek(start)
        text = unscanned = file.read(CHUNK_LENGTH) + file.readline(MAX_RECORD_LENGTH)
        max_length = CHUNK_LENGTH + MAX_RECORD_LENGTH
        while quoted_field.findall(unscanned)[-1:] == [""] and (
            line := file.readline(max_length - len(text))
        ):
            text += line
            unscanned = f'"{line}'
        end, byte_count = file.tell(), file.buffer.tell()
    if "\0" in text:
        raise InputError(
            "The file has NUL characters. Set the encoding option to utf-16-le, or save it as CSV."
        )
    line_count = text.count("\n") + text.count("\r") - text.count("\r\n")
    chunk = Chunk(
        start, end, len(text), first_line, line_count, byte_count / (source.path.stat().st_size or 1)
    )
    if len(text) == max_length:
        for _ in read_rows(source, chunk):  # The parser can name the line of an unclosed quote.
            pass
        raise InputError(f"Line {first_line + line_count} is longer than {MAX_RECORD_LENGTH:,} characters.")
    return chunk


def read_rows(source: Source, chunk: Chunk) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the number of its first line."""
    with open_source(source) as file:
        file.seek(chunk.start)
        text = file.read(chunk.length)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=source.delimiter, strict=True)
    line = chunk.first_line
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = chunk.first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"Line {line} is not valid CSV ({error}). Check its quotes.") from error


def read_header(source: Source) -> tuple[int, list[str]]:
    chunk = find_chunk(source, 0, 1)
    while not (header := next(read_rows(source, chunk), None)):
        if not chunk.length:
            raise InputError("The file is empty.")
        chunk = find_chunk(source, chunk.end, chunk.first_line + chunk.line_count)
    line, names = header[0], [name.strip() for name in header[1]]
    if names.count("") > len(names) / 2:
        raise InputError(f"Line {line} must name the columns, but is mostly empty. Remove any title rows.")
    return line, [name or f"column {index}" for index, name in enumerate(names, 1)]


def parse_numbers(values: Sequence[str], source: Source) -> np.ndarray | None:
    """None unless every value is a finite number."""
    if source.delimiter == ";" and not source.decimal and any(map(THOUSANDS_WITH_POINT.fullmatch, values)):
        return None  # In the locales that use semicolons, 1.200 is 1200.
    if source.decimal == ",":
        values = [value.replace(".", "_").replace(",", ".") for value in values]
    try:
        numbers = np.array(values, dtype=np.float64)
    except ValueError:
        return None
    return (
        numbers if np.isfinite(numbers).all() and "_" not in "".join(values) else None
    )  # float("1_0") is 10.


def summarize_column(cells: Sequence[str], lines: Sequence[int], source: Source) -> Statistics:
    values = [value for value in map(str.strip, cells) if value.lower() not in MISSING_VALUES]
    counts = len(values), len(cells) - len(values)
    if not values:
        return Statistics(*counts)
    if (numbers := parse_numbers(values, source)) is None:
        value = next(value for value in values if parse_numbers([value], source) is None)
        line = lines[[*map(str.strip, cells)].index(value)]
        note = f"Not numeric: line {line} has {' '.join(value.split())[:40]!r}."
        if re.fullmatch(r"[-+]?\d*[.,]\d+", value):
            note += " If that is a decimal fraction, set the decimal option."
        return Statistics(*counts, note=note)
    moments = numbers.min(), numbers.max(), numbers.mean(), numbers.var() * len(values)
    return Statistics(*counts, *map(float, moments))


def summarize_chunk(
    source: Source, header_line: int, column_count: int, chunk: Chunk
) -> tuple[float, list[Statistics]]:
    rows = {line: row for line, row in read_rows(source, chunk) if line > header_line}
    for line, row in rows.items():
        if len(row) != column_count:
            raise InputError(
                f"Line {line} has {len(row)} fields, but the header (line {header_line}) has "
                f"{column_count}. Check for title rows, and that the delimiter is {source.delimiter!r}."
            )
    lines, columns = list(rows), zip(*rows.values(), strict=True) if rows else [()] * column_count
    return chunk.end_fraction, [summarize_column(cells, lines, source) for cells in columns]


def merge_statistics(first: Statistics, second: Statistics) -> Statistics:
    """Chan's formula, which keeps its precision when the values are large and their variance is small."""
    value_count = first.value_count + second.value_count
    delta, weight = second.mean - first.mean, second.value_count / (value_count or 1)
    return Statistics(
        value_count,
        first.missing_count + second.missing_count,
        min(first.minimum, second.minimum),
        max(first.maximum, second.maximum),
        first.mean + delta * weight,
        first.squared_deviations + second.squared_deviations + first.value_count * weight * delta * delta,
        first.note or second.note,
    )


def format_row(name: str, column: Statistics) -> list[str]:
    """`std` is the sample standard deviation, as in a spreadsheet's STDEV."""
    figures = [""] * 4
    if column.value_count and not column.note:
        figures[:3] = f"{column.minimum:.15g}", f"{column.maximum:.15g}", f"{column.mean:.12g}"
        if column.value_count > 1:
            figures[3] = f"{math.sqrt(column.squared_deviations / (column.value_count - 1)):.6g}"
    return [name, str(column.value_count), str(column.missing_count), *figures, column.note]


def write_summary(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the byte order mark.
        csv.writer(file).writerows([OUTPUT_HEADER, *rows])


def write_sample(path: Path, row_count: int) -> None:
    generator = random.Random(0)
    cities = ["Zürich", "São Paulo", "Washington, D.C.", "Kraków"]
    comments = ["", "", "", "gift", 'marked "fragile"', "ring twice,\nthen wait"]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["order", "city", "quantity", "price", "discount", "comment"])
        for order in range(1, row_count + 1):
            bits = generator.getrandbits(32)
            discount = "" if bits % 5 else bits % 31
            price = f"{generator.triangular(1, 200, 20):.2f}"
            writer.writerow([order, cities[bits >> 30], 1 + bits % 7, price, discount, comments[bits % 6]])


async def summarize_file(
    pool: aw.Pool,
    source: Source,
    output_path: Path,
    on_update: Callable[[float, int, list[list[str]]], object],
) -> list[list[str]]:
    """After each chunk, `on_update` gets the fraction that is done, the row count and the summary so far."""
    source = source._replace(delimiter=source.delimiter or await pool.submit(detect_delimiter, source))
    header_line, names = await pool.submit(read_header, source)
    totals, rows = [Statistics()] * len(names), []
    jobs = deque()  # Merged in file order, so that rounding does not depend on timing.
    chunk = await pool.submit(find_chunk, source, 0, 1)
    try:
        while chunk.length or jobs:
            if chunk.length and len(jobs) <= pool.workers:
                jobs.append(pool.submit(summarize_chunk, source, header_line, len(names), chunk))
                chunk = await pool.submit(find_chunk, source, chunk.end, chunk.first_line + chunk.line_count)
                continue
            fraction, columns = await jobs.popleft()
            totals = list(map(merge_statistics, totals, columns))
            rows = list(map(format_row, names, totals))
            on_update(fraction, totals[0].value_count + totals[0].missing_count, rows)
    finally:
        await aw.Promise.all_settled(jobs)  # After an error, the later chunks' errors are of no interest.
    await pool.submit(write_summary, output_path, rows)
    return rows


def print_progress(fraction: float, row_count: int, rows: list[list[str]]) -> None:
    print(f"{fraction:4.0%} {row_count:,} rows", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="default: INPUT's name with -summary.csv")
    parser.add_argument(
        "--encoding", default="utf-8-sig", help="such as windows-1252 or utf-16; default: UTF-8"
    )
    parser.add_argument(
        "--delimiter", choices=list(DELIMITERS), metavar="CHARACTER", help="default: detected"
    )
    parser.add_argument("--decimal", choices=[".", ","], default="", metavar="CHARACTER", help="default: .")
    parser.add_argument("--sample", type=int, metavar="ROWS", help="first create INPUT, with sample data")
    options = parser.parse_args()
    output_path = options.output or options.input.parent / f"{options.input.stem}-summary.csv"
    source = Source(options.input, options.encoding, options.delimiter or "", options.decimal)
    if output_path.resolve() == source.path.resolve():
        parser.error("output must not be the input file")
    if options.sample is not None and source.path.exists():
        parser.error(f"--sample would overwrite {source.path}")
    try:
        async with aw.Pool() as pool:
            if options.sample is not None:
                await pool.submit(write_sample, source.path, options.sample)
            rows = await summarize_file(pool, source, output_path, print_progress)
    except (InputError, OSError, LookupError) as error:  # LookupError is an unknown encoding.
        sys.exit(f"{parser.prog}: {error}")
    sys.stdout.reconfigure(errors="replace")  # The terminal may lack a character of the file.
    print_table([OUTPUT_HEADER, *rows])
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    asyncio.run(main())
