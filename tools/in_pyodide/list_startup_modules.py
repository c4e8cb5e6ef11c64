"""List the standard library's files that start-up imports: list_startup_modules.py OUTPUT_FILE."""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import pyodide_js

# With their imports, these are a pool's caller and worker, StateWorker and the JavaScript module's host.
STARTUP_PACKAGES = ("backends.browser", "bridge", "state")

await pyodide_js.loadPackage("anyworker-pools", messageCallback=lambda _: None)  # noqa: F704, PLE1142
for package_name in STARTUP_PACKAGES:
    package = import_module(f"anyworker.{package_name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)

specs = [getattr(module, "__spec__", None) for module in sys.modules.values()]
paths = [str(spec.origin) for spec in specs if spec]
Path(sys.argv[1]).write_text("\n".join(path.partition(".zip/")[2] for path in paths if ".zip/" in path))
