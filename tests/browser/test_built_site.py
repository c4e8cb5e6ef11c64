"""The site that users get, and the wheel on a Pyodide that is not ours."""

import json
import zipfile

import pytest
from caller import Caller, lay_out

from tools.static_server import static_server

SCHEDULE = "(await aw.Queue('reports', 'memory://').schedule('daily', cron='0 3 * * *')).close()"


@pytest.fixture(scope="module")
def site(pytestconfig):
    return pytestconfig.rootpath / "site"


def test_start_up_compiles_no_module_of_the_standard_library(caller):
    in_caller, in_worker, in_state_worker = caller.run("""
        def list_source_modules():
            specs = [getattr(module, "__spec__", None) for module in list(sys.modules.values())]
            paths = [str(spec.origin) for spec in specs if spec]
            return [path for path in paths if ".zip/" in path and path.endswith(".py")]

        class Inspector:
            @aw.query
            def list_modules(self):
                return list_source_modules()

        async with aw.Pool(1) as pool, await aw.StateWorker.create(Inspector, max_workers=1) as inspector:
            in_workers = await pool.submit(list_source_modules), await inspector.list_modules()
        list_source_modules(), *in_workers
    """)

    assert (in_caller, in_worker, in_state_worker) == ([], [], [])


def test_the_lock_file_loads_compiled_wheels(caller):
    paths = caller.run("[sys.modules[name].__file__ for name in ('anyworker.pool.pool', 'cloudpickle')]")

    assert [path.rpartition(".")[2] for path in paths] == ["pyc", "pyc"]


def test_a_traceback_starts_at_the_job_and_quotes_the_standard_library(caller):
    lines = caller.run("""
        import json
        async with aw.Pool(1) as pool:
            [outcome] = await aw.Promise.all_settled([pool.submit(json.loads, "{")])
        str(outcome.error.__cause__).splitlines()
    """)

    assert "json/__init__.py" in lines[2]
    assert lines[3].strip() == "return _default_decoder.decode(s)"


def test_the_compiled_wheel_has_every_module_and_data_file(site):
    def list_files(pattern):
        with zipfile.ZipFile(next(site.glob(pattern))) as wheel:
            return {
                name.removesuffix("c"): None if name.endswith((".py", ".pyc", "RECORD")) else wheel.read(name)
                for name in wheel.namelist()
            }

    assert list_files("pyodide/compiled/anyworker-*.whl") == list_files("pyodide/anyworker-*.whl")


def test_schedules_work_from_the_sites_lock_file(caller):
    assert caller.run(SCHEDULE) is None


def test_pydantic_is_loaded_only_on_request(caller):
    assert "pydantic" not in caller.run("list(pyodide_js.loadedPackages.to_py())")
    assert caller.run("""
        await pyodide_js.loadPackage("pydantic")
        import pydantic
        pydantic.TypeAdapter(set[int]).validate_json("[1]")
    """) == {1}


def test_micropip_needs_only_stock_pyodide_and_a_schedule_names_what_to_install(
    page, site, tmp_path, pytestconfig
):
    def read_lock(directory):
        return json.loads((directory / "pyodide-lock.json").read_text())

    # The npm package has no wheels, so this keeps those of the site's that stock Pyodide lists too.
    stock_names = read_lock(pytestconfig.rootpath / "node_modules" / "pyodide")["packages"]
    lock = read_lock(site / "pyodide")
    lock["packages"] = {name: entry for name, entry in lock["packages"].items() if name in stock_names}
    lay_out(tmp_path, site, {"pyodide/pyodide-lock.json": json.dumps(lock)})
    [wheel] = site.glob("pyodide/anyworker-*.whl")
    with static_server(tmp_path) as url:
        arguments = f"'{url}/pyodide/{wheel.name}', index_urls=['{url}/empty-index']"
        install = f"pyodide_js.loadPackage('micropip'); import micropip; await micropip.install({arguments})"
        caller = Caller(page, url, install=install)

        assert caller.run("await aw.Pool(1).submit(abs, -2)") == 2
        with pytest.raises(Exception, match=r"need the package cronsim.*micropip.install\('cronsim'\)"):
            caller.run(SCHEDULE)
