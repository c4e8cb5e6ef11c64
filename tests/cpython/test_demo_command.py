"""The README's first command."""

import re
import shlex
import subprocess

import pytest


@pytest.mark.timeout(180)  # The first run creates an environment.
def test_the_first_command_of_the_readme_parses_the_standard_library(pytestconfig):
    root = pytestconfig.rootpath
    first_line = re.search(r"```sh\n(.*)", (root / "README.md").read_text(encoding="utf-8"))[1]
    command = shlex.split(first_line, comments=True)
    assert command == ["./build.sh", "demo"]

    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    counts = re.search(r"Files parsed: ([\d,]+)\. Functions found: ([\d,]+)\.", result.stdout).groups()
    file_count, function_count = (int(count.replace(",", "")) for count in counts)
    assert file_count > 500
    assert function_count > 10_000
    assert len(re.findall(r"(?m)^ +\d+  \S+ +\S+\.py:\d+$", result.stdout)) == 20
    assert "Could not be parsed" not in result.stdout
    assert re.search(r"Speed-up: \d.*same results", result.stdout)
