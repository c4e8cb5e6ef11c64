"""Jobs and their caller see one set of files."""

import contextlib
import mmap
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import anyworker as aw
from support import capture_exception, get_worker_id


@pytest.fixture(autouse=True)
def working_directory(tmp_path):
    with contextlib.chdir(tmp_path):
        yield


def describe_tree(root="."):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else (path.read_bytes(), path.stat().st_mode & 0o700)

    return {path.relative_to(root).as_posix(): describe(path) for path in Path(root).rglob("*")}


def append_text(path, text):
    with open(path, "a") as file:
        file.write(text)


def write_at(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def write_through_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:2] = b"mm"


def replace_atomically(path, data):
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
        file.write(data)
    os.replace(file.name, path)


def swap_files(first, second):
    os.rename(first, f"{first}.old")
    os.rename(second, first)
    os.rename(f"{first}.old", second)


def replace_with_directory(path):
    os.remove(path)
    os.mkdir(path)


# Each takes the root of the tree that it changes.
STEPS = [
    lambda root: os.makedirs(root / "in" / "empty"),
    lambda root: (root / "in" / "a.txt").write_text("abcd"),
    lambda root: (root / "in" / "é 1.bin").write_bytes(bytes(range(256)) * 3000),
    lambda root: (root / "nothing").touch(),
    lambda root: (root / "in" / "a.txt").write_text("dcba"),
    lambda root: append_text(root / "in" / "a.txt", "e"),
    lambda root: append_text(root / "in" / "é 1.bin", "tail"),
    lambda root: append_text(root / "in" / "é 1.bin", "more"),
    lambda root: write_at(root / "in" / "é 1.bin", 500_000, b"middle"),
    lambda root: write_at(root / "in" / "a.txt", 4, b"overlap"),
    lambda root: os.truncate(root / "in" / "a.txt", 3),
    lambda root: write_through_mapping(root / "in" / "a.txt"),
    lambda root: swap_files(root / "in" / "a.txt", root / "in" / "é 1.bin"),
    lambda root: os.rename(root / "in", root / "out"),
    lambda root: (os.rename(root / "out", root / "away"), os.rename(root / "away", root / "out")),
    lambda root: os.chmod(root / "nothing", 0o400),
    lambda root: os.chmod(root / "nothing", 0o600),
    lambda root: (os.truncate(root / "out" / "a.txt", 900_000), (root / "new").write_text("")),
    lambda root: (replace_atomically(root / "new", b"1"), os.remove(root / "new")),
    lambda root: shutil.copytree(root / "out", root / "copy"),
    lambda root: replace_atomically(root / "out" / "a.txt", b"new"),
    lambda root: (os.remove(root / "copy" / "a.txt"), append_text(root / "copy" / "a.txt", "fresh")),
    lambda root: replace_with_directory(root / "nothing"),
    lambda root: shutil.rmtree(root / "out"),
]
if os.name == "posix":
    STEPS.append(lambda root: os.symlink("copy/a.txt", root / "link"))


async def test_each_change_by_the_caller_or_by_a_job_gives_the_tree_that_a_local_call_gives():
    roots = local, remote = Path("local"), Path("remote")
    async with aw.Pool(1) as writer, aw.Pool(1) as reader:
        for root in roots:
            root.mkdir()
        for index, step in enumerate(STEPS):
            step(local)
            await writer.submit(step, remote)
            expected = describe_tree(local)
            assert describe_tree(remote) == expected, index
            for pool in writer, reader:
                assert await pool.map(describe_tree, roots) == [expected] * 2, index


async def test_a_file_that_the_caller_keeps_open_is_current_also_after_a_rename():
    async with aw.Pool(1) as pool:
        with open("log", "wb", buffering=0) as file:
            for index in range(40):
                file.write(b"x" * (index % 7 + 1))
                assert await pool.submit(Path("log").read_bytes) == Path("log").read_bytes()
            if os.name == "posix":
                os.rename("log", "log.1")
                await pool.submit(int)
                file.write(b"end")
                assert (await pool.submit(Path("log.1").read_bytes)).endswith(b"xend")


@pytest.mark.not_under_wine("an append is not atomic on Windows")
async def test_concurrent_appends_all_arrive_and_a_concurrent_replacement_is_whole():
    async with aw.Pool(2) as pool:
        await pool.start()
        await aw.Promise.all(pool.submit(append_text, "log", f"{index}\n") for index in range(200))
        assert sorted(map(int, Path("log").read_text().split())) == list(range(200))

        await aw.Promise.all(pool.submit(replace_atomically, "./log", text) for text in (b"a" * 9, b"b"))
        assert Path("log").read_bytes() in (b"a" * 9, b"b")


@pytest.mark.not_under_wine("Windows does not rename an open file")
async def test_an_open_file_follows_a_rename_by_the_other_side():
    def open_log():
        global log
        log = Path("worker.log").open("ab", buffering=0)  # noqa: SIM115

    def write_log(data):
        log.write(data)

    async with aw.Pool(1, initializer=open_log) as pool:
        await pool.submit(write_log, b"a")
        with open("caller.log", "wb", buffering=0) as file:
            os.rename("worker.log", "worker.1")
            await pool.submit(os.rename, "caller.log", "caller.1")
            file.write(b"c")
        await pool.submit(write_log, b"b")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {
        "worker.1": b"ab",
        "caller.1": b"c",
    }


async def test_writes_arrive_from_a_failing_job_a_generator_and_an_initializer():
    def write_and_fail():
        Path("partial").write_text("kept")
        raise ValueError("no")

    def write_parts():
        for name in "ab":
            Path(name).write_text(name)
            yield name

    async with aw.Pool(1, initializer=append_text, initargs=("started", "once")) as pool:
        assert isinstance(await capture_exception(pool.submit(write_and_fail)), ValueError)
        assert [Path(name).read_text() async for name in pool.submit_generator(write_parts)] == ["a", "b"]
    assert (Path("partial").read_text(), Path("started").read_text()) == ("kept", "once")


@pytest.mark.browser_only
async def test_the_second_of_two_concurrent_changes_in_place_fails_by_path_and_leaves_nothing():
    def change(offset):
        Path(f"beside-{offset}").touch()
        write_at("table", offset, b"x")
        return get_worker_id()

    def read_through_mapping():
        with open("table", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            return mapping[:]

    Path("table").write_bytes(b"....")
    async with aw.Pool(2) as pool:
        await pool.start()
        outcomes = await aw.Promise.all_settled([pool.submit(change, 0), pool.submit(change, 1)])
        [(loser, error)] = [(index, each.error) for index, each in enumerate(outcomes) if each.error]
        assert (type(error), error.filename) == (OSError, os.path.abspath("table"))
        assert sorted(os.listdir()) == [f"beside-{1 - loser}", "table"]
        expected = b"x..." if loser else b".x.."
        assert await aw.Promise.all(pool.submit(read_through_mapping) for _ in "ab") == [expected] * 2
        assert await aw.Promise.all(pool.submit(describe_tree) for _ in "ab") == [describe_tree()] * 2

        await aw.Promise.all(pool.options(retries=1).submit(change, offset) for offset in (2, 3))
        assert Path("table").read_bytes() == expected[:2] + b"xx"


@pytest.mark.browser_only
async def test_a_conflict_stops_a_generator_before_its_value():
    def change_and_yield():
        write_at("table", 0, b"g")
        yield 1
        Path("later").touch()

    Path("table").write_bytes(b"..")
    async with aw.Pool(1) as pool:
        await pool.start()
        stream = pool.submit_generator(change_and_yield)
        write_at("table", 1, b"c")
        with pytest.raises(aw.WorkerLost, match="table"):
            await anext(stream)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"table": b".c"}


@pytest.mark.browser_only
async def test_consecutive_changes_in_place_by_one_worker_do_not_conflict():
    Path("table").write_bytes(bytes(300))
    async with aw.Pool(1) as pool:
        await aw.Promise.all(pool.submit(write_at, "table", offset, b"x") for offset in range(300))
    assert Path("table").read_bytes() == b"x" * 300


@pytest.mark.browser_only
async def test_only_a_missing_path_outside_the_shared_directories_gets_a_note():
    os.makedirs("/private", exist_ok=True)
    Path("/private/data").touch()
    async with aw.Pool(1) as pool:
        outside = await capture_exception(pool.submit(Path("/private/data").read_text))
        inside = await capture_exception(pool.submit(Path("absent").read_text))
    assert type(outside) is type(inside) is FileNotFoundError
    assert "/private/data is outside the directories that the caller shares" in outside.__notes__[0]
    assert not hasattr(inside, "__notes__")


@pytest.mark.browser_only
async def test_a_blob_arrives_as_a_read_only_binary_file_and_is_freed_with_its_job():
    import js

    def read_file(file):
        file.seek(2)
        with pytest.raises(PermissionError):
            Path(file.name).write_bytes(b"")
        return os.path.basename(file.name), file.read(), file.writable()

    named = js.File.new(js.Array.of("a,b\n"), "../data.csv")
    async with aw.Pool(1) as pool:
        assert await pool.submit(read_file, named) == (".._data.csv", b"b\n", False)
        blobs = [js.Blob.new(js.Array.of(text)) for text in ("", "x" * 300_000)]
        assert await pool.map(lambda item: len(item[0].read()), [[blob] for blob in blobs]) == [0, 300_000]
        path = await pool.submit(lambda file: file.name, named)
        assert not await pool.submit(os.path.exists, path)
        result = await capture_exception(pool.submit(eval, "__import__('js').Blob.new()"))
        assert isinstance(result, aw.SerializationError)
