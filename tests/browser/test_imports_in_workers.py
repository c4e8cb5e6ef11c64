"""Workers can import what the caller can."""

import zipfile

import pytest


@pytest.fixture(scope="module", autouse=True)
def running_pool(caller):
    caller.run("""
        from importlib import import_module

        def write(path, text):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)

        def value_in(module):
            return import_module(module).VALUE

        write("early.py", "VALUE = 'early'")
        pool = aw.Pool(1)
        await pool.start()
    """)


def write_wheel(directory, name):
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(directory / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"VALUE = {name!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_modules_written_before_and_after_the_start_are_there(caller):
    assert caller.run("""
        write("late.py", "def double(n): return 2 * n")
        import late
        await pool.submit(value_in, "early"), await pool.submit(late.double, 4)
    """) == ("early", 8)


def test_a_package_brings_its_data_files(caller):
    assert (
        caller.run("""
        write("tides/__init__.py", "from importlib.resources import read_text")
        write("tides/data/high.txt", "06:12")
        write("tides/table.py", "from . import read_text; VALUE = read_text('tides', 'data/high.txt')")
        await pool.submit(value_in, "tides.table")
    """)
        == "06:12"
    )


def test_a_directory_put_on_the_path_later_is_there(caller):
    assert caller.run("""
        write("/opt/my-code/extra.py", "VALUE = 'extra'")
        missing, _ = await error_of(pool.submit(value_in, "extra"))
        sys.path.append("/opt/my-code")
        missing, await pool.submit(value_in, "extra")
    """) == ("ModuleNotFoundError", "extra")


def test_workers_follow_the_caller_into_another_working_directory(caller):
    assert caller.run("""
        import contextlib
        write("/srv/my-project/nearby.py", "VALUE = 'nearby'")
        await pool.submit(int)
        with contextlib.chdir("/srv/my-project"):
            found = await pool.submit(value_in, "nearby"), await pool.submit(os.getcwd)
        found
    """) == ("nearby", "/srv/my-project")


def test_a_module_that_was_broken_can_be_mended_or_deleted(caller):
    assert caller.run("""
        write("draft.py", "VALUE = = 1")
        write("scrap.py", "VALUE = 1")
        broken, _ = await error_of(pool.submit(value_in, "draft"))
        write("draft.py", "VALUE = 'mended'")
        os.remove("scrap.py")
        mended = await pool.submit(value_in, "draft")
        deleted, _ = await error_of(pool.submit(value_in, "scrap"))
        broken, mended, deleted
    """) == ("SyntaxError", "mended", "ModuleNotFoundError")


def test_files_that_cannot_be_read_do_not_stop_the_others(caller):
    assert (
        caller.run("""
        write("odd/locked.py", "")
        os.chmod("odd/locked.py", 0)
        os.symlink("loop.py", "odd/loop.py")
        write("odd/sound.py", "VALUE = 'sound'")
        await pool.submit(value_in, "odd.sound")
    """)
        == "sound"
    )


def test_a_package_that_micropip_installs_after_the_start_is_there(caller, served):
    write_wheel(served, "ebb")

    assert caller.run("""
        await pyodide_js.loadPackage("micropip")
        import micropip
        await micropip.install(f"{js.location.origin}/ebb-1.0-py3-none-any.whl")
        from importlib.metadata import version
        await pool.submit(value_in, "ebb"), await pool.submit(version, "ebb")
    """) == ("ebb", "1.0")


def test_packages_names_what_only_the_workers_load(caller, served):
    write_wheel(served, "flood")

    assert caller.run("""
        from importlib.util import find_spec
        async with aw.Pool(1, packages=["numpy", "flood-1.0-py3-none-any.whl"]) as own:
            total = await own.submit(lambda: int(import_module("numpy").arange(5).sum()))
            value = await own.submit(value_in, "flood")
        total, value, find_spec("flood")
    """) == (10, "flood", None)


def test_the_pages_numpy_reaches_running_and_new_workers(caller):
    assert caller.run("""
        await pyodide_js.loadPackage("numpy")
        import numpy as np
        matrix = np.diag(np.full(400, 2.0))
        async with aw.Pool(1) as new:
            inverses = [await each.submit(np.linalg.inv, matrix) for each in (pool, new)]
        [float(inverse.trace()) for inverse in inverses]
    """) == [200, 200]


@pytest.mark.parametrize("name", ["no-such-package", "absent-1.0-py3-none-any.whl"])
def test_a_missing_package_fails_the_calls_by_name_and_close_returns(caller, name):
    kind, message = caller.run(f"""
        lacking = aw.Pool(1, packages=[{name!r}])
        error = await error_of(lacking.submit(abs, -1))
        await lacking.close()
        error
    """)

    assert kind == "StartupError"
    assert name in message
    assert "crashed" not in message
