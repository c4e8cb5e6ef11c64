"""The real standard library writes the files that tests/smoke/test_split_and_merge.py expects of Pyodide."""

import pytest
from example_scripts import run_script

from tests.split_and_merge_data import EXPECTED_DIGESTS, SCRIPT_PATH, compute_digests, write_input


@pytest.mark.parametrize("options", [[], ["--async"]], ids=["blocking", "async"])
def test_the_script_writes_the_expected_files(tmp_path, options):
    write_input(tmp_path / "input.txt")

    run_script(SCRIPT_PATH, *options, "input.txt", "output", cwd=tmp_path)

    assert compute_digests(tmp_path / "output") == EXPECTED_DIGESTS
