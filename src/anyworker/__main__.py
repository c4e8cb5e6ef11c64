"""`python -m anyworker`."""

import sys

from anyworker.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
