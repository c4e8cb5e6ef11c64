import asyncio
import gc

import pytest

import anyworker as aw
from support import capture_exception, loop_forever, sleep_and_return

SCRIPT = """
import anyworker as aw
from neighbour import strip_word

class Entry:
    pass

def add(self, word):
    self.state.words = [*getattr(self.state, "words", []), strip_word(word)]
    self.state.last = Entry()

def get_words(self):
    return vars(self.state).get("words"), isinstance(getattr(self.state, "last", None), Entry)

@aw.query(supersede=False)
def run(self, function):
    return function(self)

queries = {"get_words": get_words, "run": run}
commands = {"add": add, "create": lambda self: "a name that is free to use"}
"""


@pytest.fixture
def write_script(tmp_path):
    def write_files(source):
        (tmp_path / "neighbour.py").write_text("def strip_word(word): return word.strip()")
        (tmp_path / "state.py").write_text(source, "utf-8-sig", newline="\r\n")
        return tmp_path / "state.py"

    return write_files


async def test_a_script_has_tables_a_namespace_and_its_neighbours(write_script):
    async with await aw.StateWorker.create(write_script(SCRIPT), max_workers=1) as handle:
        assert await handle.get_words() == (None, False)
        pinned_query = handle.run(lambda self: vars(self.state))
        await handle.add(" tide ")
        assert await pinned_query == {}
        for function in lambda self: setattr(self.state, "words", []), lambda self: setattr(self, "state", 1):
            assert "Make it a command" in str(await capture_exception(handle.run(function)))
        await capture_exception(handle.run(lambda _: __import__("os")._exit(1)))
        assert await handle.get_words() == (["tide"], True)
        assert await handle.create() == "a name that is free to use"


async def test_either_table_may_be_absent(write_script):
    async with await aw.StateWorker.create(write_script("queries = {'one': lambda self: 1}")) as handle:
        assert await handle.one() == 1
    async with await aw.StateWorker.create(write_script("commands = {'two': lambda self: 2}")) as handle:
        assert await handle.two() == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def broken(:", "SyntaxError"),
        ("queries = [len]", "`queries` must be a dict"),
        ("commands = {'add': 5}", "commands['add'] must be a function"),
        ("queries = {'get': lambda: 1}", "takes `self` first"),
        ("queries = commands = {'both': id}", "'both' is in both"),
        ("commands = {'terminate': id}", "cannot be named 'terminate'"),
    ],
)
async def test_a_bad_script_fails_with_the_cause_and_leaves_no_worker(write_script, source, cause):
    assert cause in str(await capture_exception(aw.StateWorker.create(write_script(source))))


async def test_a_missing_script_is_named():
    error = await capture_exception(aw.StateWorker.create("nowhere.py"))
    assert isinstance(error, aw.StartupError)
    assert "nowhere.py" in str(error)


async def test_a_bad_class_fails_with_the_cause_and_leaves_no_worker():
    class Unmarked:
        pass

    class Holder:
        def __init__(self, factory):
            self.value = factory()

        @aw.query
        def get(self):
            return self.value

    assert "no method that is marked" in str(await capture_exception(aw.StateWorker.create(Unmarked)))
    assert isinstance(
        await capture_exception(aw.StateWorker.create(Holder, [lambda: 1 / 0])), ZeroDivisionError
    )
    assert "self.value" in str(
        await capture_exception(aw.StateWorker.create(Holder, [lambda: (n for n in ())]))
    )
    assert "argument 1 of Holder" in str(
        await capture_exception(aw.StateWorker.create(Holder, [(n for n in ())]))
    )

    creation = aw.StateWorker.create(Holder, [loop_forever])
    await asyncio.sleep(0.1)
    assert creation.cancel()


async def test_kwargs_reach_the_constructor():
    class Point:
        def __init__(self, x, *, source):
            self.values = x, source

        @aw.query
        def get_values(self):
            return self.values

    async with await aw.StateWorker.create(Point, [1], kwargs={"source": 2}) as handle:
        assert await handle.get_values() == (1, 2)


async def test_a_dropped_handle_finishes_its_calls_and_ends_its_workers(write_script):
    query = (await aw.StateWorker.create(write_script(SCRIPT))).run(lambda _: sleep_and_return(0.1, "done"))
    gc.collect()
    assert await query == "done"


async def test_a_later_worker_that_cannot_boot_fails_only_calls_that_no_worker_can_take(write_script, caplog):
    path = write_script(SCRIPT)
    async with await aw.StateWorker.create(path, max_workers=2) as handle:
        await handle.add("committed")
        path.with_name("neighbour.py").write_text("raise OSError('import failed')")
        while "import failed" not in caplog.text:
            assert await aw.Promise.all(handle.run(lambda _: sleep_and_return(0.1, 1)) for _ in range(2)) == [
                1,
                1,
            ]
        await capture_exception(handle.run(lambda _: __import__("os")._exit(1)))
        error = await capture_exception(handle.add("lost"))
        assert isinstance(error, aw.StartupError)
        assert "import failed" in str(error)

        write_script(SCRIPT)
        while (result := await handle.get_words().catch(lambda _: None)) is None:
            await asyncio.sleep(0.2)
        assert result == (["committed"], True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source", 5),
        ("args", "abc"),
        ("kwargs", {1: 2}),
        ("max_workers", 0),
        ("graceful_query_cancellation", "no"),
        ("packages", "x"),
    ],
)
def test_a_bad_option_fails_immediately_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        aw.StateWorker.create(**{"source": dict, name: value})


def test_a_method_cannot_be_both_and_a_marked_class_still_works_by_itself():
    class Counter:
        count = 0

        @aw.command(replay=True)
        def add(self):
            self.count += 1
            return self.count

    assert Counter().add() == 1
    with pytest.raises(TypeError, match="both"):
        aw.query(Counter.add)
    with pytest.raises(TypeError, match="decorates"):
        aw.command(True)


async def test_a_scripts_classes_keep_their_identity_in_every_worker_and_through_the_caller(write_script):
    source = """
import collections, dataclasses, enum, os
@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    number: int = 0
Kind = enum.Enum("Kind", "A")
def fill_table(self):
    self.state.table = collections.defaultdict(lambda: Key(), {Key(1): "key", Kind.A: "kind"})
commands = {"fill_table": fill_table}
queries = {
    "list_keys": lambda self: list(self.state.table),
    "look_up_keys": lambda self, keys: [*map(self.state.table.get, keys), self.state.table[0] == Key()],
    "exit_worker": lambda self: os._exit(1),
}
"""
    async with await aw.StateWorker.create(write_script(source), max_workers=1) as handle:
        await handle.fill_table()
        keys = await handle.list_keys()
        await capture_exception(handle.exit_worker())
        assert await handle.look_up_keys(keys) == ["key", "kind", True]


async def test_a_class_keeps_the_globals_that_it_was_created_with():
    source = """
import functools, anyworker as aw
SCALE = 1
class Base:
    @aw.query
    def get_scale(self): ...
class Scaler(Base):
    def get_scale(self): return SCALE
    @aw.query
    @functools.cache
    def apply(self, function): return function()
"""
    exec(source, cell := {"__name__": "cell"})
    async with await aw.StateWorker.create(cell["Scaler"], max_workers=1) as handle:
        cell["SCALE"] = 100
        await handle.apply(eval("lambda: SCALE", cell))
        assert await handle.get_scale() == 1
