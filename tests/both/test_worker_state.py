"""What lasts in a worker, and what each job gets from the caller again."""

import collections
import functools
import gc
import logging
import os
import sys

import pytest

import anyworker as aw
from anyworker.futures import ProcessPoolExecutor
from support import capture_exception

INITIALIZER = """
    class Scorer:
        weights = None
        limit = 1
        def score(self): return THRESHOLD
    THRESHOLD, model, counts, connection = 1, None, {}, (n for n in ())
    def connect():
        global connection
        connection = "connected"
    def load(name):
        global model
        model, counts["loaded"], Scorer.weights = Scorer(), True, name
        globals()["computed"] = name
        connect()
    def read():
        counts["jobs"] = counts.get("jobs", 0) + 1
        return connection, computed, dict(counts), Scorer.weights, Scorer.limit
    def score(): return model.score()
"""


async def test_what_the_initializer_assigns_or_uses_belongs_to_the_worker(cell):
    main = cell(INITIALIZER)
    async with aw.Pool(1, initializer=functools.partial(main.load, "small")) as pool:
        assert await pool.submit(main.read) == ("connected", "small", {"loaded": True, "jobs": 1}, "small", 1)
        main.connection, main.counts, main.Scorer.weights, main.Scorer.limit = None, {}, "caller's", 2
        assert await pool.submit(main.read) == ("connected", "small", {"loaded": True, "jobs": 2}, "small", 2)


async def test_an_object_of_the_initializer_sees_current_globals(cell):
    main = cell(INITIALIZER)
    async with aw.Pool(1, initializer=main.load, initargs=["small"]) as pool:
        for main.THRESHOLD in range(4):
            assert await pool.submit(main.score) == main.THRESHOLD
            assert await pool.map(eval("lambda _: score()", vars(main)), "ab") == [main.THRESHOLD] * 2


async def test_a_cache_keeps_its_entries_until_its_function_or_a_global_changes(cell, capsys):
    source = """
        @functools.cache
        def load(name):
            print("miss")
            return name, get_rate()
    """
    main = cell("import functools\nRATES = [1]\ndef get_rate(): return RATES[0]\ndef use(): return load('a')")
    async with aw.Pool(1) as pool:
        for change, rate in (source, 1), ("RATES[0] = 2", 2), ("def get_rate(): return 3", 3), (source, 3):
            cell(change)
            assert [await pool.submit(main.use) for _ in range(3)] == [("a", rate)] * 3
            assert await pool.submit(main.load, "a") == ("a", rate)
            assert capsys.readouterr().out == "miss\n"


async def test_globals_with_computed_names_are_current_or_missing(cell):
    main = cell("""
        def handle_sum(): return sum(VALUES)
        def dispatch(name): return globals()["handle_" + name]()
        def evaluate(text): return eval(text)
        def use_unpicklable(): return generator
        def leave_behind():
            global leftover
            leftover = 1
        generator = (n for n in ())
    """)
    async with aw.Pool(1) as pool:
        for number in range(3):
            main.VALUES, main.SCALE = [number], number
            assert await pool.submit(main.dispatch, "sum") == number
            assert await pool.submit(main.evaluate, "SCALE") == number
            await pool.submit(main.leave_behind)
            assert isinstance(await capture_exception(pool.submit(main.evaluate, "leftover")), NameError)


async def test_an_unpicklable_global_is_named_with_a_remedy(cell):
    main = cell("""
        rows = {"source": (n for n in ())}
        class Reader:
            def read(self): return rows
    """)
    async with aw.Pool(1) as pool:
        message = str(await capture_exception(pool.submit(main.Reader)))
    assert "the global 'rows' that Reader.read uses['source'], of type generator" in message
    assert "initializer" in message


async def test_a_large_global_in_many_jobs_logs_one_hint(cell, caplog):
    main = cell("table = bytes(9 * 2**20)\nsmall = [1]\ndef measure(): return len(table) + len(small)")
    async with aw.Pool(1) as pool:
        for _ in range(5):
            assert await pool.submit(main.measure) == 9 * 2**20 + 1
    (hint,) = caplog.messages
    assert "pool.share(table)" in hint


async def test_items_that_hold_one_large_object_do_not_copy_it_each():
    table = bytes(2**22)
    async with aw.Pool(1) as pool:  # One copy for each item would take 40 GB.
        items = [([table], index) for index in range(10_000)]
        assert await pool.map(lambda item: len(item[0][0]) + item[1], items) == [
            *range(2**22, 2**22 + 10_000)
        ]


async def test_a_stream_over_a_list_keeps_aliases_to_globals(cell):
    main = cell("class Node: pass\nROOT = Node()\ndef is_root(node): return node is ROOT")
    async with aw.Pool(1) as pool:
        assert [each async for each in pool.stream(main.is_root, [main.Node(), main.ROOT])] == [False, True]


async def test_interleaved_maps_each_keep_their_own_globals(cell):
    main = cell("def scale(number): return number * FACTORS[0]")
    async with aw.Pool(1) as pool:
        streams = []
        for factor in 2, 3:
            main.FACTORS = [factor]
            streams.append(pool.stream(main.scale, range(300)))
        for number in range(300):
            assert [await anext(stream) for stream in streams] == [2 * number, 3 * number]


@pytest.mark.blocks
def test_in_a_drop_in_only_what_a_job_changes_lasts(cell):
    main = cell("""
        class Model:
            calls = 0
        total, seen, settings = 0, [], {}
        def step():
            global total
            total += 1
            Model.calls += 1
            seen.append(1)
            return total, Model.calls, len(seen), settings["step"]
    """)
    with ProcessPoolExecutor(1) as executor:
        for main.settings["step"] in range(1, 4):
            assert executor.submit(main.step).result() == (main.settings["step"],) * 4


def describe_environment():
    import os
    import sys

    return os.path.basename(os.getcwd()), os.getenv("REGION"), os.getenv("OWN"), "added" in sys.path


def change_environment(directory):
    import os
    import sys

    os.chdir(directory)
    os.environ.update(REGION="changed", OWN="changed")
    sys.path.append("added")


@pytest.fixture
def environment_jobs(cell):
    """By value, so that no worker imports pytest."""
    return [
        type(function)(function.__code__, vars(cell("")))
        for function in (describe_environment, change_environment)
    ]


async def test_a_job_has_the_callers_current_environment(tmp_path, monkeypatch, environment_jobs):
    describe, change = environment_jobs
    async with aw.Pool(1, initializer=lambda: os.environ.update(OWN="own")) as pool:
        for name in "north", "south":
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            monkeypatch.setenv("REGION", name)
            monkeypatch.setenv("OWN", name)
            assert await pool.submit(describe) == (name, name, "own", False)
            await pool.submit(change, "..")
            assert await pool.submit(describe) == (name, name, "own", False)
        monkeypatch.delenv("REGION")
        monkeypatch.setattr(sys, "path", [*sys.path, "added"])
        assert await pool.submit(describe) == ("south", None, "own", True)


async def test_each_job_has_the_environment_of_its_own_submit(tmp_path, monkeypatch, environment_jobs):
    async with aw.Pool(1) as pool:
        pool.pause()
        jobs = []
        for name in "abc":
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            monkeypatch.setenv("REGION", name)
            jobs.append(pool.submit(environment_jobs[0]))
        pool.resume()
        assert [(await job)[:2] for job in jobs] == [(name, name) for name in "abc"]


async def test_what_a_module_sets_on_import_lasts(tmp_path, monkeypatch):
    (tmp_path / "sets_variable.py").write_text("import os\nos.environ['FROM_IMPORT'] += ' changed'")
    monkeypatch.setenv("FROM_IMPORT", "set")
    monkeypatch.syspath_prepend(tmp_path)
    async with aw.Pool(1) as pool:
        for _ in range(2):
            assert (
                await pool.submit(lambda: __import__("sets_variable").os.getenv("FROM_IMPORT"))
                == "set changed"
            )


@pytest.mark.cpython_only
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete a working directory")
async def test_a_working_directory_that_is_created_again_is_entered_again(tmp_path, monkeypatch):
    async with aw.Pool(1) as pool:
        for name in "first", "second":
            (tmp_path / "output" / name).mkdir(parents=True)
            monkeypatch.chdir(tmp_path / "output")
            assert await pool.submit(os.listdir) == [name]
            monkeypatch.chdir(tmp_path)
            (tmp_path / "output" / name).rmdir()
            (tmp_path / "output").rmdir()


async def test_an_initializer_can_call_basic_config(caplog):
    def configure():
        logging.basicConfig(stream=sys.stdout, format="worker: %(message)s")

    async with aw.Pool(1, initializer=configure) as pool:
        assert await pool.submit(lambda: [type(each).__name__ for each in logging.root.handlers]) == [
            "StreamHandler",
            "OutputForwarder",
        ]
        await pool.submit(logging.warning, "forwarded")
    assert caplog.messages == ["forwarded"]


async def test_a_result_is_decoded_although_only_its_job_held_its_class():
    def create_instance(number):
        return type("Temporary", (), {"number": number})()

    async with aw.Pool(1) as pool:
        jobs = [pool.submit(lambda same: same, create_instance(number)) for number in range(1100)]
        await pool.join()
        gc.collect()
        assert [(await job).number for job in jobs] == list(range(1100))


async def test_closures_for_a_state_keep_their_own_globals(cell):
    main = cell("""
        import anyworker as aw
        limit = 1
        class Rules:
            @aw.command
            def store(self, rule): self.rule = rule
            @aw.query
            def compare(self, rule): return limit, self.rule(), rule()
        def create_rule(): return lambda: limit
    """)
    async with await aw.StateWorker.create(main.Rules, max_workers=1) as rules:
        main.limit = 2
        await rules.store(main.create_rule())
        main.limit = 3
        assert await rules.compare(main.create_rule()) == (1, 2, 3)


@pytest.mark.blocks
def test_in_a_drop_in_a_filled_cache_does_not_hide_the_callers_new_value(cell):
    main = cell("def look_up(): return table['rate'], table['missing']")
    with ProcessPoolExecutor(1) as executor:
        for rate in range(3):
            main.table = collections.defaultdict(int, rate=rate)
            assert executor.submit(main.look_up).result() == (rate, 0)
