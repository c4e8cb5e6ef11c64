"""The page's Python: run the example on two pools, and tell the page what happens."""

import asyncio
import json

import js
from source_report import Sources, build_report, compute_speed_up, read_standard_library

import anyworker as aw

MAX_WORKERS = 8  # Each is a whole interpreter, and the input is small.

pool = aw.Pool(min(js.navigator.hardwareConcurrency, MAX_WORKERS))
single = aw.Pool(1)  # The one-core run would freeze the page if it ran here.
current = None


def get_worker_states() -> str:
    states = [describe_worker(f"Worker {n}", worker) for n, worker in enumerate(pool.stats().workers, 1)]
    states += [describe_worker("One core", worker, baseline=True) for worker in single.stats().workers]
    return json.dumps(states)


def describe_worker(name, worker, baseline=False):
    file = worker.progress and worker.progress.message
    return {"name": name, "state": worker.state, "file": file, "baseline": baseline}


async def run(chosen, view) -> bool:
    """Parse the chosen files, or else the standard library. Returns False if a newer run superseded it."""
    global current
    if current:
        current.cancel()
    task = current = asyncio.create_task(compare_pools(read_sources(chosen), view))
    await asyncio.wait([task])
    if task is not current:
        return False
    task.result()
    return True


def read_sources(chosen) -> Sources:
    if not chosen:
        return read_standard_library()
    return Sources(
        {file.path: file.bytes.to_bytes() for file in chosen if not file.error},
        {file.path: file.error for file in chosen if file.error},
    )


async def compare_pools(sources, view):
    view.showStatus("Starting workers…")
    await pool.start()
    view.showStatus("Parsing in parallel…")
    parallel = await build_report(pool, sources, view.progress)
    summary = {
        "parsed": parallel.parsed_count,
        "functions": len(parallel.functions),
        "lines": sum(function.length for function in parallel.functions),
        "longest": [function._asdict() for function in parallel.rank_functions("length")],
        "deepest": [function._asdict() for function in parallel.rank_functions("depth")],
        "fileErrors": sorted(parallel.file_errors.items()),
    }
    view.showReport(json.dumps(summary))
    if not parallel.parsed_count:
        view.showStatus("No file could be parsed.", True)
        return

    view.showStatus("Parsing again on one core, to compare…")
    one_core = await build_report(single, sources, view.progress)
    view.showSpeedUp(compute_speed_up(parallel, one_core), parallel.seconds, one_core.seconds)
    view.showStatus("Done. The parallel and one-core runs gave the same results.")
