"""The differential corpus, run from its files in a process without pytest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.differential.harness import list_differences, load_corpus


@pytest.mark.parametrize("options", [[], ["--no-cache"]], ids=["cached", "uncached"])
def test_script_files_give_the_results_of_local_calls(options):
    command = [sys.executable, "-m", "tests.differential.run_files", *options]
    outcomes = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    differences = [
        line for script in load_corpus() for line in list_differences(script, outcomes[script.name])
    ]
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)
