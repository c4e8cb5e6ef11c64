"""Sort the lines of a file: workers write sorted parts, and another job merges them.

python split_and_merge.py [--async] INPUT_FILE OUTPUT_DIRECTORY
"""

import argparse
import asyncio
import heapq
import multiprocessing
from contextlib import ExitStack
from functools import partial
from pathlib import Path

PART_COUNT = 4
WORKER_COUNT = 2


def write_part(input_path, output_directory, index):
    """Part `index` has every `PART_COUNT`th line, starting at line `index`."""
    lines = input_path.read_bytes().splitlines()[index::PART_COUNT]
    part_path = output_directory / f"part-{index}.txt"
    part_path.write_bytes(b"".join(sorted(line + b"\n" for line in lines)))
    return part_path


def merge_parts(part_paths, output_directory):
    temporary_path = output_directory / "merged.tmp"
    with ExitStack() as stack, temporary_path.open("wb") as merged:
        merged.writelines(heapq.merge(*(stack.enter_context(path.open("rb")) for path in part_paths)))
    temporary_path.replace(output_directory / "merged.txt")


def main_blocking(input_path, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    with multiprocessing.Pool(WORKER_COUNT) as pool:
        part_paths = pool.map(partial(write_part, input_path, output_directory), range(PART_COUNT))
        pool.apply(merge_parts, (part_paths, output_directory))
        pool.close()
        pool.join()


def call_with_future(method, *arguments):
    """Calls a pool's `*_async` method. Its callbacks, which may run on another thread, settle the future."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    method(
        *arguments,
        callback=partial(loop.call_soon_threadsafe, future.set_result),
        error_callback=partial(loop.call_soon_threadsafe, future.set_exception),
    )
    return future


async def main(input_path, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    with multiprocessing.Pool(WORKER_COUNT) as pool:
        job = partial(write_part, input_path, output_directory)
        part_paths = await call_with_future(pool.map_async, job, range(PART_COUNT))
        merged = call_with_future(pool.apply_async, merge_parts, (part_paths, output_directory))
        pool.close()
        await merged


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input_file", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--async", dest="is_async", action="store_true", help="wait through callbacks")
    options = parser.parse_args()
    if options.is_async:
        asyncio.run(main(options.input_file, options.output_directory))
    else:
        main_blocking(options.input_file, options.output_directory)
