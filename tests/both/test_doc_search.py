"""The search example."""

import re
import sys

import pytest
from example_scripts import EXAMPLES, run_script

import anyworker as aw

MODULES = ["json", "math", "shutil", "tempfile", "urllib", "winreg"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import doc_search

    return doc_search


def names(hits):
    return [hit.name for hit in hits]


def test_the_obvious_answer_ranks_first(example):
    index = example.Index(MODULES)
    best = {
        "temporary directory": "tempfile.TemporaryDirectory",
        "RECURSIVELY copying directories!": "shutil.copytree",
        "greatest common divisor": "math.gcd",
        "urljoin": "urllib.parse.urljoin",
        "raw_decode": "json.JSONDecoder.raw_decode",
    }

    assert {text: index.search(text)[0].name for text in best} == best
    assert [index.search(text) for text in ("", "?!", "zyzzyva")] == [[], [], []]
    assert example.Index([]).search("anything") == []


async def test_each_search_sees_the_updates_before_it_and_no_others(example):
    model = example.Index(MODULES)
    updates = [
        ("add", {"sea.tide": "The zyzzyva rises.", "sea.moon": "It pulls the zyzzyva, and the directory."}),
        ("add", {"sea.tide": "Replaced."}),
        ("remove", "sea.moon"),
        ("remove", "sea.moon"),
    ]
    searches, expected = [], []

    async with await aw.StateWorker.create(example.Index, [MODULES], max_workers=2) as index:
        for method, argument in updates:
            getattr(index, method)(argument)
            getattr(model, method)(argument)
            for text in "zyzzyva", "directory":
                searches.append(index.search(text))
                expected.append(model.search(text))
        answers = await aw.Promise.all(searches)

    assert answers == expected
    assert [names(hits) for hits in answers[::2]] == [["sea.tide", "sea.moon"], ["sea.moon"], [], []]


@pytest.mark.blocks
def test_the_script_searches_the_whole_library_and_updates_the_index(tmp_path):
    output = run_script(EXAMPLES / "doc_search.py", cwd=tmp_path).stdout

    assert re.match(r"Indexed \d+,\d{3} docstrings", output)
    assert re.search(r"copy a directory tree\n.* shutil\.copytree ", output)
    before, after = output.split("\nAfter")
    assert "anyworker.query" not in before
    assert "anyworker.query" in after.splitlines()[1]


@pytest.mark.parametrize(
    ("words", "first"), [(["common", "divisor"], "math.gcd"), (["zyzzyva"], "Nothing found")]
)
async def test_words_come_from_the_command_line(example, capsys, monkeypatch, words, first):
    monkeypatch.setattr(example, "SKIPPED", sys.stdlib_module_names - {"math"})

    await example.main(words)

    assert first in capsys.readouterr().out.splitlines()[3]
