"""tqdm, dask and the thread-based APIs, after `patch()`."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# Copied from this environment, since dask needs PyYAML, which has no wheel for Pyodide on PyPI.
PACKAGES = ["dask", "fsspec", "packaging", "tlz", "toolz", "tqdm", "yaml"]


@pytest.fixture(scope="module", autouse=True)
def patch_and_install_packages(caller, served):
    with zipfile.ZipFile(served / "packages.zip", "w") as archive:
        for name in PACKAGES:
            directory = Path(find_spec(name).origin).parent
            for path in directory.rglob("*"):
                if path.suffix in (".py", ".yaml") and "tests" not in path.relative_to(directory).parts:
                    archive.write(path, path.relative_to(directory.parent))
    caller.run("""
        import site
        from pyodide.http import pyfetch

        aw.patch()
        await (await pyfetch("packages.zip")).unpack_archive(extract_dir=site.getsitepackages()[0])

        def square_and_locate(number):
            import js
            return number * number, "page" if hasattr(js, "document") else "worker"
    """)


def test_process_map_runs_in_workers_and_later_bars_work(caller):
    results, first_bar, later_bar = caller.run("""
        import io
        from tqdm import tqdm
        from tqdm.contrib.concurrent import process_map

        first, later = io.StringIO(), io.StringIO()
        results = process_map(square_and_locate, range(3), max_workers=1, file=first)
        list(tqdm(range(5), file=later))
        results, first.getvalue(), later.getvalue()
    """)

    assert results == [(0, "worker"), (1, "worker"), (4, "worker")]
    assert "3/3" in first_bar
    assert "5/5" in later_bar


def test_the_processes_scheduler_of_dask_runs_in_workers(caller):
    assert caller.run("""
        import dask
        dask.compute(*map(dask.delayed(square_and_locate), [2, 3]), scheduler="processes", num_workers=1)
    """) == ((4, "worker"), (9, "worker"))


def test_the_default_scheduler_of_dask_stays_synchronous(caller):
    assert caller.run("import dask; dask.delayed(square_and_locate)(2).compute()") == (4, "page")


@pytest.mark.parametrize(
    "code",
    [
        "from multiprocessing.pool import ThreadPool; ThreadPool(2)",
        "from multiprocessing.dummy import Pool; Pool()",
        "from concurrent.futures import ThreadPoolExecutor; ThreadPoolExecutor().submit(abs, 1)",
        "from threading import Timer; Timer(1, print).start()",
        "from tqdm.contrib.concurrent import thread_map; thread_map(abs, [1], disable=True)",
        "import dask; dask.delayed(abs)(1).compute(scheduler='threads')",
    ],
)
def test_an_api_that_needs_threads_names_the_cause(caller, code):
    error_type, message = caller.run(f"await error_of(eval_code_async({code!r}))")

    assert error_type == "RuntimeError"
    assert "Pyodide has no threads" in message
