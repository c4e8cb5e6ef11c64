"""examples/csv_summary.py, as a script and with chunks so small that they end everywhere."""

import csv
import io
import statistics
import tracemalloc

import pytest
from example_scripts import EXAMPLES, run_script

import anyworker as aw
from examples import csv_summary
from examples.csv_summary import InputError, Source

ROWS = [
    ["city", "price, net", "size"],
    ["Zürich", "1.5", "10"],
    ['a "quoted",\r\nmultiline; value\n', "", "20"],
    ["", "4.5", "N/A"],
    ['"', "-3", "60"],
]
EXPECTED_SUMMARY = [
    ["city", "3", "1", "", "", "", ""],
    ["price, net", "3", "1", "-3", "4.5", "1", "3.77492"],
    ["size", "3", "1", "10", "60", "30", "26.4575"],
]


def format_csv(**options):
    csv.writer(text := io.StringIO(), **options).writerows(ROWS)
    return text.getvalue()


class InlinePool:
    """Runs jobs in this process, where the test's CHUNK_LENGTH applies."""

    workers = 2

    def submit(self, function, *arguments):
        try:
            return aw.Promise.resolve(function(*arguments))
        except InputError as error:
            return aw.Promise.reject(error)


@pytest.fixture
def summarize(tmp_path):
    def summarize(content, **options):
        (path := tmp_path / "input.csv").write_bytes(content)
        source = Source(path, **options)
        return csv_summary.summarize_file(InlinePool(), source, tmp_path / "output.csv", lambda *_: None)

    return summarize


def test_the_script_agrees_with_the_statistics_module(tmp_path):
    result = run_script(EXAMPLES / "csv_summary.py", "orders.csv", "--sample", 70_000, cwd=tmp_path)

    with (tmp_path / "orders.csv").open(encoding="utf-8", newline="") as file:
        discounts = [float(row["discount"]) for row in csv.DictReader(file) if row["discount"]]
    with (tmp_path / "orders-summary.csv").open(encoding="utf-8-sig", newline="") as file:
        summary = {name: figures for name, *figures, _ in csv.reader(file)}
    counts = [len(discounts), 70_000 - len(discounts)]
    expected = [*counts, 0, 30, statistics.mean(discounts), statistics.stdev(discounts)]
    assert list(map(float, summary["discount"])) == pytest.approx(expected, rel=1e-5)
    assert summary["order"][:5] == ["70000", "0", "1", "70000", "35000.5"]
    assert len(result.stderr.splitlines()) > 1, "expected a progress line for each chunk"


def test_the_script_reports_invalid_input_in_one_line(tmp_path):
    (tmp_path / "input.csv").write_text(format_csv(), "utf-16")

    result = run_script(EXAMPLES / "csv_summary.py", "input.csv", cwd=tmp_path, expected_status=1)

    [line] = result.stderr.splitlines()
    assert "not valid utf-8" in line
    assert not (tmp_path / "input-summary.csv").exists()


FORMATS = {
    "crlf": (format_csv().encode(), {}),
    "lf": (format_csv(lineterminator="\n").encode(), {}),
    "cr": (format_csv(lineterminator="\r").encode(), {}),
    "bom_and_quotes": (format_csv(quoting=csv.QUOTE_ALL).encode("utf-8-sig"), {}),
    "semicolons": (format_csv(delimiter=";").encode(), {}),
    "tabs": (format_csv(delimiter="\t").encode(), {}),
    "blank_lines": (("\n" + format_csv(lineterminator="\0").replace("\0", "\n\n,,\n")).encode(), {}),
    "no_final_newline": (format_csv().rstrip().encode(), {}),
    "quote_in_unquoted_field": (format_csv().replace("Zürich", '5" pipe').encode(), {}),
    "decimal_comma": (format_csv(delimiter=";").replace(".", ",").encode(), {"decimal": ","}),
    "windows_1252": (format_csv().encode("cp1252"), {"encoding": "windows-1252"}),
    "utf_16_le": (f"\ufeff{format_csv()}".encode("utf-16-le"), {"encoding": "utf-16"}),
    "utf_16_be": (f"\ufeff{format_csv()}".encode("utf-16-be"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize(("content", "options"), FORMATS.values(), ids=FORMATS)
async def test_the_summary_is_independent_of_format_and_chunk_length(
    summarize, monkeypatch, content, options
):
    for chunk_length in range(1, 120):
        monkeypatch.setattr(csv_summary, "CHUNK_LENGTH", chunk_length)

        rows = await summarize(content, **options)

        assert [row[:-1] for row in rows] == EXPECTED_SUMMARY, chunk_length


INVALID_FILES = {
    "empty": (b"\n\n", "empty"),
    "windows_1252": (format_csv().encode("cp1252"), "not valid utf-8.*windows-1252"),
    "utf_16_without_bom": ("a,b\n1,2\n".encode("utf-16-le"), "NUL.*utf-16"),
    "title_row": (b"Report\na;b\n1;2\n", "Line 2 has 2 fields.*title rows"),
    "padded_title_row": (b"Report,,\na,b,c\n1,2,3\n", "Line 1 must name the columns"),
    "short_row_in_a_later_chunk": (b"a,b\r\n" + b'1,"x\ny"\r\n' * 200_000 + b"3", "Line 400002 has 1 fields"),
    "unclosed_quote": (b'a,b\n1,2\n3,"4\n' + b"5,6\n" * 600_000, "Line 3 .*quotes"),
    "long_line": (b"a,b\n" + b"1," * 1_500_000, "Line 2 is longer"),
    "ambiguous_delimiter": (b"a,b;c\n1,2;3\n", "',' or ';'"),
}


@pytest.mark.parametrize(("content", "pattern"), INVALID_FILES.values(), ids=INVALID_FILES)
async def test_an_invalid_file_is_rejected_with_the_cause(summarize, content, pattern):
    with pytest.raises(InputError, match=pattern):
        await summarize(content)


@pytest.mark.parametrize("value", ["1,5", "1.200", "1_000", "inf", "12 kg"])
async def test_a_column_with_a_non_number_gets_a_note_instead_of_statistics(summarize, value):
    _, row = await summarize(f"a;b\n1;2\n3;{value}\n".encode())

    assert row[3:7] == [""] * 4
    assert f"line 3 has {value!r}" in row[7]


async def test_peak_memory_is_a_fraction_of_the_file_size(summarize, monkeypatch):
    monkeypatch.setattr(csv_summary, "CHUNK_LENGTH", 2**14)
    content = b"a,b\n" + b"1,%s\n" % (b"x" * 500) * 20_000
    tracemalloc.start()
    try:
        await summarize(content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < len(content) / 10
