"""anyworker.mjs under Node.js. Each script must exit by itself."""

import json
import re
import shutil
import subprocess

import pytest
from caller import lay_out_module

PROJECT = {
    "main.py": """
from helpers import double

def read_data():
    print("printed by a job")
    return open("data.txt").read()

def read_file(file): return file.read().decode()
def count(limit): yield from range(limit)
def spin():
    while True: pass

queries = {"double": lambda self, number: double(number)}
""",
    "helpers.py": "def double(number): return 2 * number",
    "data.txt": "text",
}
PROJECT_SCRIPT = """
import { load } from "./anyworker.mjs";

const python = await load({
    pyodide: new URL("pyodide", import.meta.url),
    packages: [process.argv[2], new URL(process.argv[3], import.meta.url)],
    files: ["main.py", "helpers.py", "data.txt"],
});
const pool = await python.pool("main.py", { workers: 1 });
const state = await python.stateWorker("main.py", { maxWorkers: 1 });
const results = [await pool.submit("read_data"), await state.call("double", 4)];
results.push(await pool.submit("read_file", new Blob(["blob"])));
for await (const value of pool.stream("double", [1, 2])) results.push(value);
for await (const value of pool.submitGenerator("count", await pool.share(2))) results.push(value);
results.push(await pool.options({ timeout: 0.1 }).submit("spin").catch((error) => error.name));
results.push(await python.pool("missing.py").catch(String));
await Promise.all([pool.close(), state.close()]);
console.log(JSON.stringify(results));
"""
TASKS = """
import anyworker as aw

queue = aw.Queue()

@queue.task
def double(number: int) -> int: return 2 * number
"""
QUEUE_SCRIPT = """
import { load } from "./anyworker.mjs";

const python = await load({ pyodide: "pyodide", store: "memory://" });
const worker = await python.worker("tasks.py");
console.log(await (await worker.queue.add("double", { number: 4 })).wait());
await worker.stop();
const queue = await python.queue("default", { store: "indexeddb://anyworker" });
console.log(await queue.add("double").catch(String));
"""


@pytest.fixture
def directory(tmp_path, site):
    """Its name needs escaping in a URL. Pyodide is copied, since Node.js resolves links."""
    directory = lay_out_module(tmp_path / "my app é", site, PROJECT)
    for name in "pyodide.mjs", "pyodide.asm.mjs":
        (directory / "pyodide" / name).unlink()
        shutil.copy(site / "pyodide" / name, directory / "pyodide")
    return directory


def run_script(directory, source, *args):
    (directory / "main.mjs").write_text(source)
    command = ["node", "main.mjs", *args]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120, check=False)
    assert process.stderr == ""
    assert process.returncode == 0
    return process.stdout.splitlines()


def test_the_manuals_script_prints_its_result(directory, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "javascript.md").read_text()
    (directory / "jobs.py").write_text(re.search(r"# jobs.py\n(.*?)```", manual, re.DOTALL)[1])
    source = re.search(r"// main.mjs\n(.*?)```", manual, re.DOTALL)[1]

    assert run_script(directory, source) == [re.search(r"; // (.*)", source)[1]]


def test_a_project_runs_from_paths_and_file_urls(directory):
    wheels = [
        f"pyodide/{next(directory.glob(f'pyodide/{name}-*.whl')).name}"
        for name in ("anyworker", "cloudpickle")
    ]

    output, last_line = run_script(directory, PROJECT_SCRIPT, *wheels)

    *results, error = json.loads(last_line)
    assert output == "printed by a job"
    assert results == ["text", 8, "blob", 2, 4, 0, 1, "JobTimeout"]
    assert error.startswith(f"StartupError: Could not load {(directory / 'missing.py').as_uri()}: ENOENT")


def test_tasks_run_in_memory_which_is_the_only_store(directory):
    (directory / "tasks.py").write_text(TASKS)

    result, error = run_script(directory, QUEUE_SCRIPT)

    assert result == "8"
    assert re.match("StoreError: .*only the store memory:// is available", error)


@pytest.mark.parametrize("missing_file", ["pyodide/pyodide.asm.wasm", "helpers.py"])
def test_a_missing_file_is_named_in_a_startup_error(directory, missing_file):
    (directory / missing_file).unlink()
    source = """
        import { load } from "./anyworker.mjs";
        console.log(await load({ pyodide: "pyodide", files: ["helpers.py"] }).catch(String));
    """

    [error] = run_script(directory, source)

    assert error.startswith("StartupError: ")
    assert missing_file in error
