"""Download a dependency group's wheels for Pyodide: python -m tools.download_pyodide_wheels GROUP FOLDER."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tools.bytecode import PYODIDE


def download(group: str, folder: str) -> None:
    info = json.loads((PYODIDE / "pyodide-lock.json").read_text())["info"]
    abi = f"pyemscripten_{info['abi_version']}"
    target = [f"--platform={abi}_wasm32", f"--python-version={info['python']}"]
    shutil.rmtree(folder, ignore_errors=True)
    pip_download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    subprocess.run([*pip_download, *target, "--group", group, "--dest", folder], check=True)
    # `pyodide lockfile` knows this platform only by its older name.
    for wheel in list(Path(folder).glob(f"*{abi}*")):
        wheel.rename(wheel.with_name(wheel.name.replace(abi, info["platform"])))


if __name__ == "__main__":
    download(*sys.argv[1:])
