"""Which of the two runtimes this is."""

import sys
from typing import Any

IN_BROWSER = sys.platform == "emscripten"  # Pyodide, on any host.

if IN_BROWSER:
    import re

    import pyodide

    if tuple(map(int, re.findall(r"\d+", pyodide.__version__)[:3])) < (0, 28, 1):
        raise ImportError(f"anyworker needs Pyodide 0.28.1 or later, not {pyodide.__version__}")


def get_notebook_shell() -> Any:
    """The IPython shell that runs the caller's cells, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
