"""The page's Python: hand each viewport to the example's painter, and each tile to the page."""

import js
from mandelbrot import Fractal, Painter, Viewport
from pyodide.ffi import to_js

import anyworker as aw

MOST_WORKERS = 8  # Each is a whole interpreter.


async def start(draw):
    global handle, painter
    workers = min(js.navigator.hardwareConcurrency, MOST_WORKERS)
    handle = await aw.StateWorker.create(Fractal, max_workers=workers)
    painter = Painter(handle.typed, lambda tile, pixels: draw(*tile, to_js(pixels)))


def show(view, steps):
    return painter.show(Viewport(view.x, view.y, view.scale, view.width, view.height), list(steps))


def workers() -> int:
    return sum(worker.state != "starting" for worker in handle.stats().workers)
