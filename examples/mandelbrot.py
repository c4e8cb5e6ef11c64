"""Draw the Mandelbrot set on every core. The viewport is a command, and each tile is a query.

The same file runs on CPython and, in a browser, on Pyodide.
"""

import argparse
import asyncio
import math
import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import anyworker as aw

TILE = 32  # Pixels a side. A superseded tile runs to its end, so it should be quick.
INSIDE = bytes([8, 16, 18, 255])
PALETTE = [
    bytes([*(round(132 - 116 * math.cos(math.tau * (n / 1024 - lag))) for lag in (0.14, 0.02, 0.0)), 255])
    for n in range(1024)
]


class Viewport(NamedTuple):
    x: float  # The centre.
    y: float
    scale: float  # The distance from one pixel to the next.
    width: int
    height: int


class Tile(NamedTuple):
    """Part of a picture that has one pixel for every `step` of the viewport's, each way."""

    step: int
    left: int
    top: int
    width: int
    height: int


class Fractal:
    @aw.command
    def look(self, view: Viewport) -> None:
        self.view = view
        self.limit = max(100, round(-40 * math.log2(view.scale)) - 200)  # A closer look takes more rounds.

    @aw.query
    def pixels(self, tile: Tile) -> bytes:
        """Red, green, blue and alpha, row by row."""
        x, y, scale, width, height = self.view
        reals = [x + ((tile.left + n + 0.5) * tile.step - width / 2) * scale for n in range(tile.width)]
        imags = [y - ((tile.top + n + 0.5) * tile.step - height / 2) * scale for n in range(tile.height)]
        return b"".join(colour(complex(real, imag), self.limit) for imag in imags for real in reals)


def colour(c: complex, limit: int) -> bytes:
    if abs(c + 1) < 0.25 or abs(1 - (1 - 4 * c) ** 0.5) < 1:  # The two largest parts need no iterating.
        return INSIDE
    z = 0j
    for count in range(limit):
        z = z * z + c
        if abs(z) > 16:
            smooth = max(0, count + 3 - math.log2(math.log2(abs(z))))
            return PALETTE[int(100 * math.sqrt(smooth) - 60) % len(PALETTE)]
    return INSIDE


def tiles(view: Viewport, step: int) -> list[Tile]:
    """From the middle outwards."""
    width, height = math.ceil(view.width / step), math.ceil(view.height / step)
    every = [
        Tile(step, left, top, min(TILE, width - left), min(TILE, height - top))
        for top in range(0, height, TILE)
        for left in range(0, width, TILE)
    ]
    return sorted(
        every, key=lambda t: math.hypot(2 * t.left + t.width - width, 2 * t.top + t.height - height)
    )


class Painter:
    """Calls `draw` with tiles of the latest viewport, and never of an earlier one."""

    def __init__(self, fractal: type[Fractal], draw: Callable[[Tile, bytes], object]) -> None:
        self.fractal = fractal
        self.draw = draw

    def show(self, view: Viewport, steps: Sequence[int] = (1,)) -> Awaitable[bool]:
        """Paint once for each step. False means that a newer viewport took over."""
        self.latest = self.fractal.look(view)  # This rejects every unfinished tile with Superseded.
        return asyncio.create_task(self._paint(view, steps, self.latest))

    async def _paint(self, view: Viewport, steps: Sequence[int], command: aw.Promise[None]) -> bool:
        for step in steps:
            if command is not self.latest:
                return False
            queries = {tile: self.fractal.pixels(tile) for tile in tiles(view, step)}
            await command  # The queries need not wait for it. But if it failed, they saw the old viewport.
            for tile, query in queries.items():
                try:
                    pixels = await query
                except aw.Superseded:
                    return False
                # A tile that came just before the next command was not superseded, but is stale by now.
                if command is not self.latest:
                    return False
                self.draw(tile, pixels)
        return command is self.latest


async def render(view: Viewport) -> list[list[bytes]]:
    """Rows of pixels, each with red, green and blue."""
    rows = [[b""] * view.width for _ in range(view.height)]

    def draw(tile: Tile, pixels: bytes) -> None:
        for n in range(tile.width * tile.height):
            rows[tile.top + n // tile.width][tile.left + n % tile.width] = pixels[4 * n : 4 * n + 3]

    async with await aw.StateWorker.create(Fractal) as handle:
        await Painter(handle.typed, draw).show(view)
    return rows


def show(rows: list[list[bytes]]) -> None:
    """A character is two pixels: its background above, and a half block below."""
    cell = "\x1b[48;2;{};{};{};38;2;{};{};{}m\N{LOWER HALF BLOCK}"
    for upper, lower in zip(rows[::2], rows[1::2], strict=True):
        print(*(cell.format(*a, *b) for a, b in zip(upper, lower, strict=True)), "\x1b[0m", sep="")


async def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a PPM image to write; default: the terminal")
    parser.add_argument("--centre", nargs=2, type=float, default=(-0.65, 0), metavar=("X", "Y"))
    parser.add_argument("--zoom", type=float, default=1)
    options = parser.parse_args(arguments)
    if not 0.1 <= options.zoom <= 1e12 or not all(abs(each) <= 4 for each in options.centre):
        parser.error("the zoom must be from 0.1 to 1e12, and the centre's X and Y from -4 to 4")

    columns, lines = shutil.get_terminal_size()
    width, height = (960, 640) if options.file else (columns, 2 * max(lines - 1, 1))
    scale = max(3 / width, 2.5 / height) / options.zoom
    rows = await render(Viewport(*options.centre, scale, width, height))
    if not options.file:
        show(rows)
        return
    try:
        options.file.write_bytes(b"P6 %d %d 255\n" % (width, height) + b"".join(map(b"".join, rows)))
    except OSError as error:
        parser.error(f"cannot write {options.file}: {error.strerror}")


if __name__ == "__main__":
    asyncio.run(main())
