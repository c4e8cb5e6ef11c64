"""Build a static site that needs no other host."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

from tools.bytecode import COMPILED_STDLIB, COMPILED_WHEELS, PYODIDE, ROOT, add_startup_bytecode
from tools.pools_wheel import build_subset_wheels

PYSCRIPT = ROOT / "node_modules" / "@pyscript" / "core" / "dist"
PACKAGE = ROOT / "src" / "anyworker"
# Pyodide's consoles load from a CDN, and the Vite example has a build of its own.
NOT_SERVED = shutil.ignore_patterns("__pycache__", "console*.html", "django_shop", "vite")


def add_pyodide(directory: Path, wheels: list[str]) -> None:
    shutil.copytree(PYODIDE, directory, ignore=NOT_SERVED)
    lock_path = directory / "pyodide-lock.json"
    # The npm package lists hundreds of wheels and ships none of them.
    lock_path.write_text(json.dumps(json.loads(lock_path.read_text()) | {"packages": {}}))
    copies = [shutil.copy(wheel, directory) for wheel in wheels]
    copies += build_subset_wheels(next(directory.glob("anyworker-*.whl")), directory)
    add_wheels = [Path(sys.executable).with_name("pyodide"), "lockfile", "add-wheels"]
    subprocess.run([*add_wheels, "--input", lock_path, "--output", lock_path, *copies], check=True)
    lock = json.loads(lock_path.read_text())
    packages = lock["packages"]
    for name in "anyworker-pools", "anyworker-queues":
        packages[name]["imports"] = []  # `import anyworker` must load the whole wheel.
    packages["anyworker"]["depends"].append("cronsim")  # For schedules. The wheel does not require it here.
    lock_path.write_text(json.dumps(lock))


def add_compiled_wheels(directory: Path) -> None:
    """The lock file then names these. The source wheels stay, for other versions of Pyodide."""
    lock_path = directory / "pyodide-lock.json"
    lock = json.loads(lock_path.read_text())
    (directory / "compiled").mkdir()
    for wheel in COMPILED_WHEELS.iterdir():
        shutil.copyfile(wheel, directory / "compiled" / wheel.name)
        lock["packages"][wheel.name.partition("-")[0].replace("_", "-")] |= {
            "file_name": f"compiled/{wheel.name}",
            "sha256": sha256(wheel.read_bytes()).hexdigest(),
        }
    lock_path.write_text(json.dumps(lock))


def add_worker_scripts(site: Path) -> None:
    """For pages whose policy forbids blob: workers."""
    shutil.copy(PACKAGE / "backends" / "browser" / "worker.mjs", site / "anyworker-worker.mjs")
    shutil.copy(PACKAGE / "backends" / "browser" / "plain_worker.js", site / "anyworker-plain-worker.js")
    for script in PACKAGE.glob("stores/*/*.mjs"):
        copy = site / f"anyworker-{script.relative_to(PACKAGE)}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(script, copy)


def build_site(site: Path, wheels: list[str], bytecode: str) -> None:
    # Built aside and moved in, so that a running server never shows half a site.
    with tempfile.TemporaryDirectory(dir=ROOT / ".build") as scratch:
        draft = Path(scratch, "site")
        shutil.copytree(ROOT / "web", draft, ignore=NOT_SERVED)
        shutil.copytree(ROOT / "examples", draft / "examples", ignore=NOT_SERVED)
        shutil.copytree(PYSCRIPT, draft / "pyscript", ignore=shutil.ignore_patterns("*.map"))
        add_worker_scripts(draft)
        add_pyodide(draft / "pyodide", wheels)
        if bytecode != "none":
            add_compiled_wheels(draft / "pyodide")
        if bytecode == "all":
            shutil.copy(COMPILED_STDLIB, draft / "pyodide")
        elif bytecode == "startup":
            add_startup_bytecode(draft / "pyodide")
        shutil.rmtree(site, ignore_errors=True)
        draft.rename(site)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("wheels", nargs="+")
    parser.add_argument(
        "--bytecode",
        choices=("none", "startup", "all"),
        default="startup",
        help="which modules of the standard library get bytecode; none leaves the wheels uncompiled too",
    )
    build_site(**vars(parser.parse_args()))
