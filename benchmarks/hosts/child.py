"""Inside a contestant's process: answer each line on stdin with a figure on stdout."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import TextIO

from benchmarks.rows import start_trial


def serve(row: str, contestant: str) -> None:
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Whatever a contestant prints is no answer.
        figures = start_trial("cpython", row, contestant)
        if isinstance(figures, AsyncGenerator):
            asyncio.run(serve_awaited(figures, answers))
            return
        with closing(figures):
            for _ in sys.stdin:
                print(json.dumps(next(figures)), file=answers, flush=True)


async def serve_awaited(figures: AsyncGenerator[float, None], answers: TextIO) -> None:
    async with aclosing(figures):
        for _ in sys.stdin:
            print(json.dumps(await anext(figures)), file=answers, flush=True)
