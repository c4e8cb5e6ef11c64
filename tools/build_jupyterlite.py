"""Build a JupyterLite that needs no other host: python -m tools.build_jupyterlite FOLDER KERNEL_WHEELS."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.build_site import ROOT

KERNEL = {"pyodideUrl": "./pyodide/pyodide.mjs", "disablePyPIFallback": True}
SETTINGS = {
    "exposeAppInBrowser": True,  # The tests reach the kernel and the files through `window.jupyterapp`.
    "litePluginSettings": {"@jupyterlite/pyodide-kernel-extension:kernel": KERNEL},
}


def build_jupyterlite(site: Path, kernel_wheels: Path) -> None:
    shutil.rmtree(site, ignore_errors=True)
    with tempfile.TemporaryDirectory() as project:
        Path(project, "jupyter-lite.json").write_text(json.dumps({"jupyter-config-data": SETTINGS}))
        shutil.copytree(kernel_wheels, Path(project, "pypi"))
        build = [Path(sys.executable).with_name("jupyter-lite"), "build", "--no-sourcemaps"]
        notebook = ROOT / "examples" / "sweep.ipynb"
        command = [*build, "--contents", notebook, "--output-dir", site]
        subprocess.run(command, cwd=project, stdout=subprocess.DEVNULL, check=True)
    (site / "pyodide").symlink_to(os.path.relpath(ROOT / "site" / "pyodide", site))


if __name__ == "__main__":
    build_jupyterlite(*(Path(path).resolve() for path in sys.argv[1:]))
