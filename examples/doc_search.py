"""Search the standard library's docstrings, in an index that every core queries and that changes live.

The same file runs on CPython and, in a browser, on Pyodide.
"""

import argparse
import asyncio
import importlib.resources
import inspect
import itertools
import math
import re
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import anyworker as aw

SEARCHES = ["temporary directory", "parse a URL", "random shuffle", "copy a directory tree", "square root"]
LIVE_SEARCH = "a query that a later command lets finish"
# These do something when they are imported, or are no library.
SKIPPED = {"antigravity", "this", "idlelib", "turtledemo", "test", "readline", "rlcompleter"}
SKIPPED |= {"distutils", "encodings", "lib2to3", "tkinter", "turtle"}  # These would only crowd the results.


class Hit(NamedTuple):
    score: float
    name: str
    summary: str


class Index:
    """Built once, in a worker. Further workers get a copy."""

    def __init__(self, modules: Iterable[str]) -> None:
        self.docs: dict[str, str] = {}
        self.lengths: dict[str, int] = {}
        self.postings: dict[str, dict[str, int]] = {}  # For each word, its weight in each docstring.
        for module in modules:
            self.add(dict(read_module(module)))

    @aw.command(replay=True)  # The other workers repeat the call, instead of getting the whole index again.
    def add(self, docs: dict[str, str]) -> None:
        for name, doc in docs.items():
            self.remove(name)
            weights = weigh(name, doc)
            self.docs[name], self.lengths[name] = doc, weights.total()
            for word, weight in weights.items():
                self.postings.setdefault(word, {})[name] = weight

    @aw.command(replay=True)
    def remove(self, name: str) -> None:
        if name in self.docs:
            del self.lengths[name]
            for word in weigh(name, self.docs.pop(name)):
                del self.postings[word][name]

    @aw.query(supersede=False)  # A search that an update overtakes is still worth its answer.
    def search(self, text: str, count: int = 3) -> list[Hit]:
        """Rank by BM25: rare words count most, repeats ever less, and mere length not at all."""
        usual_length = sum(self.lengths.values()) / max(len(self.docs), 1)
        scores: Counter[str] = Counter()
        for word in dict.fromkeys(words(text) + pairs(text)):
            found = self.postings.get(word, {})
            rarity = math.log((len(self.docs) + 1) / (len(found) + 0.5))
            for name, weight in found.items():
                scores[name] += rarity * weight / (weight + 1.2 + 0.8 * self.lengths[name] / usual_length)
        return [Hit(score, name, summary(self.docs[name])) for name, score in scores.most_common(count)]

    @aw.query(supersede=False)
    def size(self) -> int:
        return len(self.docs)


def words(text: str) -> list[str]:
    """Split at capitals and underscores too, and cut off endings, so that "parsing" finds `parse_args`."""
    found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", text)
    return [re.sub(r"(?<=...)(ing|ie[sd]|e[sd]?|y|(?<!s)s)$", "", word.lower()) for word in found]


def pairs(text: str) -> list[str]:
    """Neighbours count as one more word, so that a phrase beats its words apart."""
    return [" ".join(pair) for pair in itertools.pairwise(words(text))]


def summary(doc: str) -> str:
    return " ".join(doc.split("\n\n")[0].split())


def weigh(name: str, doc: str) -> Counter[str]:
    """A word counts three times in the name, twice in the first paragraph, and once further down."""
    return Counter(3 * words(name) + words(summary(doc)) + pairs(summary(doc)) + words(doc))


def read_module(name: str) -> Iterator[tuple[str, str]]:
    """The names and docstrings of what is public in a module, and in the modules inside it."""
    if name.startswith("_") or "._" in name:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(name)
    except Exception:  # It is no module, or is for another platform. Not all of those raise ImportError.
        return
    yield from read_object(name, module)
    if hasattr(module, "__path__"):  # Not with pkgutil, which can fail on Pyodide's zipped library.
        for file in sorted(file.name for file in importlib.resources.files(module).iterdir()):
            yield from read_module(f"{name}.{file.removesuffix('.py')}")


def read_object(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value.__doc__, str):
        yield name, inspect.cleandoc(value.__doc__)
    if inspect.ismodule(value) or inspect.isclass(value):
        for key, member in list(vars(value).items()):
            if not key.startswith("_") and belongs(value, key, member):
                yield from read_object(f"{name}.{key}", member)


def belongs(owner: Any, key: str, member: Any) -> bool:
    """Whether it is a method of a class, or a function or class that a module does not merely import."""
    if inspect.isclass(owner):
        return inspect.isroutine(member)
    if hasattr(owner, "__all__"):
        return callable(member) and key in owner.__all__
    return callable(member) and str(getattr(member, "__module__", "")).lstrip("_").startswith(owner.__name__)


def show(text: str, hits: list[Hit]) -> None:
    print(f"\n{text}")
    for hit in hits:
        print(f"{hit.score:6.1f}  {hit.name:40}  {textwrap.shorten(hit.summary, 70, placeholder='...')}")
    if not hits:
        print("  Nothing found.")


async def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="what to search for; default: a tour")
    text = " ".join(parser.parse_args(arguments).words)

    async with await aw.StateWorker.create(Index, [sorted(sys.stdlib_module_names - SKIPPED)]) as handle:
        index = handle.typed
        print(f"Indexed {await index.size():,} docstrings.")
        if text:
            show(text, await index.search(text, count=10))
            return
        answers = await aw.Promise.all(index.search(each) for each in SEARCHES)
        for each, hits in zip(SEARCHES, answers, strict=True):
            show(each, hits)

        # Nothing is awaited in between: each search sees the index as of its own place in the order.
        before = index.search(LIVE_SEARCH)
        added = index.add(dict(read_object("anyworker", aw)))
        after = index.search(LIVE_SEARCH)
        await added
        show(f"Before adding anyworker's docstrings: {LIVE_SEARCH}", await before)
        show(f"After: {LIVE_SEARCH}", await after)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # For text that the terminal cannot show.
    asyncio.run(main())
