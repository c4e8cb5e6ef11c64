import os
import sys

from tests.differential.calls import submit


def read_environment():
    return os.environ.get("DIFFERENTIAL_VARIABLE"), "differential_directory" in " ".join(sys.path)


submit(read_environment)
os.environ["DIFFERENTIAL_VARIABLE"] = "first"
submit(read_environment)
sys.path.append(os.path.abspath("differential_directory"))
os.environ["DIFFERENTIAL_VARIABLE"] = "second"
submit(read_environment)
del os.environ["DIFFERENTIAL_VARIABLE"]
sys.path.pop()
submit(read_environment)
