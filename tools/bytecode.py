"""Compile for the site's Pyodide: python -m tools.bytecode (stdlib | wheels WHEEL...)."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from tools.pools_wheel import build_subset_wheels

ROOT = Path(__file__).parent.parent
PYODIDE = ROOT / "node_modules" / os.environ.get("PYODIDE_PACKAGE", "pyodide")
COMPILED_STDLIB = ROOT / ".build" / "bytecode" / PYODIDE.name / "python_stdlib.zip"
COMPILED_WHEELS = COMPILED_STDLIB.with_name("wheels")


def run_in_pyodide(
    script: str, *paths: Path | str, pyodide=PYODIDE, stdlib=COMPILED_STDLIB, env=None
) -> None:
    tools = ROOT / "tools"
    command = ["node", tools / "run_in_pyodide.mjs", pyodide, stdlib, tools / "in_pyodide" / script, *paths]
    subprocess.run(command, env=env, check=True)


def compile_stdlib() -> None:
    COMPILED_STDLIB.parent.mkdir(parents=True, exist_ok=True)
    run_in_pyodide("compile_stdlib.py", COMPILED_STDLIB, stdlib=PYODIDE / COMPILED_STDLIB.name)


def compile_wheels(*wheels: str) -> None:
    shutil.rmtree(COMPILED_WHEELS, ignore_errors=True)
    COMPILED_WHEELS.mkdir()
    for wheel in wheels:
        shutil.copy(wheel, COMPILED_WHEELS)
    build_subset_wheels(next(COMPILED_WHEELS.glob("anyworker-*.whl")), COMPILED_WHEELS)
    # Compiled wheels have no sources, so column numbers would only add to their size.
    env = os.environ | {"PYTHONNODEBUGRANGES": "1"}
    run_in_pyodide("compile_wheels.py", COMPILED_WHEELS, ROOT, sysconfig.get_path("purelib"), env=env)


def add_startup_bytecode(pyodide_directory: Path) -> None:
    """Only for the modules that start-up imports: bytecode for all would triple the archive's size."""
    with tempfile.NamedTemporaryFile("r") as listing:
        run_in_pyodide("list_startup_modules.py", listing.name, pyodide=pyodide_directory)
        names = sorted(set(listing.read().splitlines()))
    with (
        ZipFile(COMPILED_STDLIB) as compiled,
        ZipFile(pyodide_directory / COMPILED_STDLIB.name, "a") as stdlib,
    ):
        for name in names:
            stdlib.writestr(ZipInfo(name), compiled.read(name), ZIP_DEFLATED, compresslevel=9)


if __name__ == "__main__":
    {"stdlib": compile_stdlib, "wheels": compile_wheels}[sys.argv[1]](*sys.argv[2:])
