"""The page's Python: store the chosen file at a path, and pass the example's results to the page."""

import shutil
from pathlib import Path

import js
from csv_summary import InputError, Source, summarize_file, write_sample
from pyodide.ffi import to_js

import anyworker as aw

MAX_WORKERS = 4  # Each is a whole interpreter with numpy.
SAMPLE_ROW_COUNT = 150_000
INPUT_PATH, OUTPUT_PATH = Path("/tmp/input.csv"), Path("/tmp/summary.csv")

pool = aw.Pool(min(js.navigator.hardwareConcurrency, MAX_WORKERS))


def copy_file(file, path):
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)


async def store_file(file):
    """The job gets the JavaScript `File` as a binary file."""
    await pool.submit(copy_file, file, INPUT_PATH)


async def store_sample():
    await pool.submit(write_sample, INPUT_PATH, SAMPLE_ROW_COUNT)


async def summarize(encoding, delimiter, decimal, show_update):
    source = Source(INPUT_PATH, encoding, delimiter, decimal)
    try:
        await summarize_file(pool, source, OUTPUT_PATH, lambda *update: show_update(*to_js(update)))
    except InputError as error:
        return to_js({"error": str(error)})
    return to_js({"output": OUTPUT_PATH.read_bytes()})  # noqa: ASYNC240 (the file is in memory)
