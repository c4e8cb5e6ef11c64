"""Workers are restored from one snapshot, and boot the slow way when that fails."""

import pytest
from caller import Caller, lay_out

# Each boot draws its own seed for hashing strings, so equal hashes mean a common snapshot.
THREE_WORKERS = """
    import random
    draw = lambda: (hash("tide"), random.random())
    async with aw.Pool(1, max_jobs_per_worker=1) as pool:
        draws = [await pool.submit(draw), await pool.submit(draw)]
    async with aw.Pool(1) as another:
        draws.append(await another.submit(draw))
    [len(set(column)) for column in zip(*draws)]
"""
FAULTY_PYODIDE = """
import {{ loadPyodide as load }} from "./real.mjs";
export function loadPyodide(options) {{
    {fault};
    return load(options);
}}
"""
FAULTS = {
    "cannot be made": "return load(options).then((it) => Object.assign(it, { makeMemorySnapshot: null }))",
    "is refused": "options._loadSnapshot?.fill(0, 0, 64)",
    "is truncated": "if (options._loadSnapshot) options._loadSnapshot = options._loadSnapshot.slice(0, 48)",
}


def test_workers_of_every_pool_share_one_snapshot_but_not_random_numbers(page, tmp_path, site, serve):
    caller = Caller(page, serve(lay_out(tmp_path, site)))

    assert caller.run(THREE_WORKERS) == [1, 3]


@pytest.mark.parametrize("fault", FAULTS)
def test_workers_boot_the_slow_way_if_the_snapshot(fault, page, tmp_path, site, serve):
    files = {
        "pyodide/real.mjs": (site / "pyodide" / "pyodide.mjs").read_text(),
        "pyodide/pyodide.mjs": FAULTY_PYODIDE.format(fault=FAULTS[fault]),
    }
    caller = Caller(page, serve(lay_out(tmp_path, site, files)))

    assert caller.run(THREE_WORKERS) == [3, 3]
