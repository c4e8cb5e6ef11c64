"""The Mandelbrot example, on small pictures."""

import asyncio
import gc
from types import SimpleNamespace

import pytest
from example_scripts import EXAMPLES, run_script

import anyworker as aw


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import mandelbrot

    return mandelbrot


def tiles_without_workers(example, view, steps):
    fractal = example.Fractal()
    fractal.look(view)
    return [(tile, fractal.pixels(tile)) for step in steps for tile in example.tiles(view, step)]


async def test_tiles_join_into_the_whole_picture(example):
    view = example.Viewport(-0.5, 0.25, 1 / 32, 71, 45)
    fractal = example.Fractal()
    fractal.look(view)

    rows = await example.render(view)

    in_one_piece = fractal.pixels(example.Tile(1, 0, 0, 71, 45))
    assert b"".join(pixel + b"\xff" for row in rows for pixel in row) == in_one_piece


async def test_only_the_latest_viewport_is_drawn(example, caplog):
    views = [example.Viewport(-0.5, n / 10, 0.02, 150, 100) for n in range(8)]
    drawn, first_tile = [], asyncio.Event()

    def draw(tile, pixels):
        drawn.append((tile, pixels))
        first_tile.set()

    async with await aw.StateWorker.create(example.Fractal, max_workers=2) as handle:
        painter = example.Painter(handle.typed, draw)
        for overtaken, view in zip(views[::2], views[1::2], strict=True):
            drawn.clear()
            first_tile.clear()
            never_begun, painting = painter.show(overtaken), painter.show(view, [4, 1])
            await first_tile.wait()
            assert not await never_begun
            assert drawn == tiles_without_workers(example, view, [4, 1])[: len(drawn)]
        assert await painting

    assert drawn == tiles_without_workers(example, view, [4, 1])
    gc.collect()
    assert not caplog.records


async def test_a_tile_that_resolved_just_before_a_command_is_not_drawn_after_it(example):
    view, tile_came, asked = example.Viewport(0, 0, 1, 1, 1), asyncio.Event(), asyncio.Event()
    answers, drawn = [b"stale", b"fresh"], []

    async def answer():
        asked.set()
        await tile_came.wait()
        return answers.pop(0)

    fractal = SimpleNamespace(look=lambda _: aw.Promise.resolve(None), pixels=lambda _: answer())
    painter = example.Painter(fractal, lambda _, pixels: drawn.append(pixels))
    first = painter.show(view)
    await asked.wait()

    tile_came.set()
    second = painter.show(view)

    assert (await first, await second, drawn) == (False, True, [b"fresh"])


@pytest.mark.blocks
def test_the_script_fills_the_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "41")
    monkeypatch.setenv("LINES", "12")

    output = run_script(EXAMPLES / "mandelbrot.py", cwd=tmp_path).stdout

    assert [line.count("▄") for line in output.splitlines()] == [41] * 11
    assert "38;2;8;16;18m" in output  # The colour of points inside the set.
    assert len(set(output.split("▄"))) > 20


async def test_the_program_writes_an_image(example, tmp_path):
    await example.main([str(tmp_path / "inside.ppm"), "--centre", "-1", "0", "--zoom", "100"])

    assert (tmp_path / "inside.ppm").read_bytes() == b"P6 960 640 255\n" + example.INSIDE[:3] * 960 * 640


@pytest.mark.parametrize("arguments", ["--zoom 0", "--zoom nan", "--centre inf 0"])
async def test_a_view_that_cannot_be_drawn_is_refused(example, capsys, arguments):
    with pytest.raises(SystemExit):
        await example.main(arguments.split())

    assert "must be from" in capsys.readouterr().err
