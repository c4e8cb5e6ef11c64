"""Runs each file of the corpus as `__main__`, with blocking calls, and prints the outcomes as JSON."""

import asyncio
import json
import runpy
import sys

import anyworker as aw
from tests.differential.harness import CORPUS_DIRECTORY, PoolHandler, isolate_script, load_corpus


class BlockingHandler(PoolHandler):
    def handle_call(self, call):
        super().handle_call(call)
        asyncio.run(self.collect_outcomes())


def run_file(name, pool):
    handler = BlockingHandler(pool)
    with isolate_script(handler, sys.modules["__main__"]):
        runpy.run_path(str(CORPUS_DIRECTORY / name), run_name="__main__")
    return handler.outcomes


if __name__ == "__main__":
    if "--no-cache" in sys.argv:
        from anyworker.serialization import encoder

        encoder.USE_CACHE = False
    with aw.Pool(1) as pool:
        print(json.dumps({script.name: run_file(script.name, pool) for script in load_corpus()}))
