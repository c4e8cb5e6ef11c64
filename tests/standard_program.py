"""samples/standard_pools.py, and what the real standard pools make of it."""

import subprocess
import sys
from functools import cache
from pathlib import Path

PATH = Path(__file__).parent / "samples" / "standard_pools.py"
AS_WRITTEN = PATH.read_text()
WITH_OUR_IMPORTS = AS_WRITTEN.replace(
    "from concurrent.futures import", "from anyworker.futures import"
).replace("from multiprocessing import", "from anyworker.multiprocessing import")


@cache
def standard_output():
    return subprocess.run(
        [sys.executable, PATH], capture_output=True, text=True, check=True
    ).stdout.splitlines()
