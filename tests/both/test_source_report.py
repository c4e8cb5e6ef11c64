"""The example, on small input."""

import codecs
import re

import pytest
from example_scripts import EXAMPLES, run_script

import anyworker as aw
from support import IN_BROWSER

SOURCE = """\
class Café:
    def brew(self, cups):
        for cup in cups:
            if cup:
                pass
            elif cups:
                with cup:
                    pass

async def rest():
    pass
"""


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import source_report

    return source_report


async def build_report(example, directory, files):
    for name, code in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(code)
    async with aw.Pool(2) as pool:
        return await example.build_report(pool, example.read_directory(directory), progress=False)


async def test_functions_are_measured_alike_however_the_file_was_saved(example, tmp_path):
    source = "# coding: utf-8\n" + SOURCE
    files = {
        "plain.py": source.encode(),
        "bom.py": codecs.BOM_UTF8 + source.encode(),
        "crlf.py": source.replace("\n", "\r\n").encode(),
        "old/cookie.py": source.replace("utf-8", "latin-1").encode("latin-1"),
    }

    report = await build_report(example, tmp_path, files)

    assert (report.parsed_count, report.file_errors) == (4, {})
    assert set(report.functions) == {
        (path, *found) for path in files for found in [(3, "Café.brew", 7, 3), (11, "rest", 2, 0)]
    }


async def test_files_that_cannot_be_parsed_are_reported_and_the_rest_go_on(example, tmp_path):
    bad = {
        "syntax.py": b"x = 1\ndef (",
        "binary.py": b"\0\xff",
        "latin.py": "name = 'Café'".encode("latin-1"),
    }
    if not IN_BROWSER:  # There it crashes the worker: see test_demo_page.py.
        bad["deep.py"] = b"x = " + b"-" * 100_000 + b"1"

    report = await build_report(example, tmp_path, {**bad, "good.py": SOURCE.encode(), "notes.txt": b"def ("})

    assert (report.parsed_count, len(report.functions)) == (1, 2)
    assert report.file_errors.keys() == bad.keys()
    assert report.file_errors["syntax.py"].startswith("line 2: ")
    assert all(report.file_errors.values())


async def test_an_error_outside_the_parser_is_raised_and_not_listed_as_a_parse_error(example):
    class Undecodable:
        def __reduce__(self):
            return int, ("not a number",)

    sources = example.Sources({"good.py": SOURCE.encode(), "undecodable.py": Undecodable()})

    async with aw.Pool(1) as pool:
        with pytest.raises(aw.SerializationError):
            await example.build_report(pool, sources, progress=False)


async def test_files_are_sent_in_chunks(example):
    sources = example.Sources({f"{index}.py": b"" for index in range(1000)})

    async with aw.Pool(1) as pool:
        report = await example.build_report(pool, sources, progress=False)
        [worker] = pool.stats().workers

    assert report.parsed_count == 1000
    assert worker.completed < 500


@pytest.mark.blocks
def test_the_script_prints_rankings_parse_errors_and_the_speed_up(tmp_path):
    (tmp_path / "good.py").write_bytes(SOURCE.encode())
    (tmp_path / "bad.py").write_bytes(b"def (")

    output = run_script(EXAMPLES / "source_report.py", tmp_path, cwd=tmp_path).stdout

    assert "Files parsed: 1. Functions found: 2." in output
    assert re.search(r"Longest, in lines\n +7  Café.brew +good.py:2\n +2  rest", output)
    assert "Could not be parsed\n  bad.py: line 1: " in output
    assert re.search(r"Speed-up: \d", output)


@pytest.mark.blocks
def test_the_script_fails_without_a_speed_up_if_no_file_is_parsed(tmp_path):
    (tmp_path / "bad.py").write_bytes(b"def (")

    result = run_script(EXAMPLES / "source_report.py", tmp_path, cwd=tmp_path, expected_status=1)

    assert "bad.py: line 1: " in result.stdout
    assert "Speed-up" not in result.stdout
    assert "No file could be parsed." in result.stderr


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), (".", "no Python files")])
async def test_a_directory_without_python_files_is_rejected(example, tmp_path, capsys, name, message):
    with pytest.raises(SystemExit):
        await example.main([str(tmp_path / name)])

    assert message in capsys.readouterr().err
