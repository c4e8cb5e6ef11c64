"""How the suite waits for its async tests and clean-ups, whether or not the runtime can block."""

import asyncio
import inspect
import sys

IN_BROWSER = sys.platform == "emscripten"
CAN_BLOCK = not IN_BROWSER or hasattr(__import__("js").WebAssembly, "Suspending")

unfinished = []


def finish(promise):
    """For the end of a fixture. Where nothing can block, awaited_pytest awaits it before the next test."""
    if CAN_BLOCK:
        promise.result()
    else:
        unfinished.append(promise)


def start_test(item):
    parameters = inspect.signature(item.obj).parameters
    running = item.obj(**{name: value for name, value in item.funcargs.items() if name in parameters})
    if not IN_BROWSER:
        return running
    marker = item.get_closest_marker("timeout")
    return asyncio.wait_for(running, marker.args[0] if marker else float(item.config.getini("timeout")))
