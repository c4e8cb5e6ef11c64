"""The manual's script for Node.js, which must end by itself."""

import re
import subprocess

MOUNT = """
pyodide.mountNodeFS("/data", ".");
await pyodide.runPythonAsync(`
import os
from pathlib import Path

os.chdir("/data")
async with aw.Pool(1) as pool:
    await pool.submit(lambda: Path("output.txt").write_text(Path("input.txt").read_text().upper()))
    try:
        await pool.submit(lambda: __import__("js").process.exit(3))
    except aw.WorkerLost as error:
        print(error)
    print(await pool.options(timeout=600).submit(abs, -1))
`);
"""


def test_the_script_of_the_manual_runs_and_workers_share_a_mounted_directory(tmp_path, site, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "hosts.md").read_text()
    (tmp_path / "main.mjs").write_text(re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1] + MOUNT)
    (tmp_path / "pyodide").symlink_to(site / "pyodide")
    (tmp_path / "node_modules").symlink_to(pytestconfig.rootpath / "node_modules")
    (tmp_path / "input.txt").write_text("tide")

    lines = subprocess.check_output(["node", "main.mjs"], cwd=tmp_path, text=True, timeout=150).splitlines()

    assert lines[0::2] == ["[0, 1, 4, 9]", "1"]
    assert lines[1].startswith("The worker exited with code 3")
    assert (tmp_path / "output.txt").read_text() == "TIDE"
