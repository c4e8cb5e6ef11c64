"""Runs a script as `__main__`, through a pool and through an oracle, and lists the outcomes that differ.

The oracle copies nothing: for each call it runs the script again from the top, skips the earlier calls, and
makes that call locally. So a script must be deterministic, and cannot use the result of a call.

A script that needs Python 3.N is named `*.py3N.txt`, which linters for older versions do not parse.
ANYWORKER_DIFFERENTIAL_SCRIPTS is a glob pattern that selects scripts of the corpus.
"""

import __future__

import ast
import contextlib
import copyreg
import functools
import os
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple

from tests.differential import calls

CORPUS_DIRECTORY = Path(__file__).parent / "corpus"


class Script(NamedTuple):
    name: str
    source: str


def load_corpus():
    scripts = []
    for path in sorted(CORPUS_DIRECTORY.glob(os.environ.get("ANYWORKER_DIFFERENTIAL_SCRIPTS", "*"))):
        match = re.fullmatch(r"\w+\.py(?:3(\d+)\.txt)?", path.name)
        if match and sys.version_info >= (3, int(match[1] or 0)):
            scripts.append(Script(path.name, path.read_text(encoding="utf-8")))
    assert scripts, f"no script selected in {CORPUS_DIRECTORY}"
    return scripts


@contextlib.contextmanager
def isolate_script(handler, main_module):
    """Installs `handler` and `main_module`, and reverts the process-wide changes that scripts make."""
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        reducer_types = set(copyreg.dispatch_table)
        sys.modules["__main__"], calls.handler, handler.exit_stack = main_module, handler, stack
        try:
            yield
        finally:
            calls.handler = None
            os.environ.pop("DIFFERENTIAL_VARIABLE", None)
            for reducer_type in copyreg.dispatch_table.keys() - reducer_types:
                if reducer_type.__module__ == "__main__":
                    del copyreg.dispatch_table[reducer_type]


def format_result(call, result):
    return repr(call.observe(result))


class CallFinished(BaseException):
    """Ends the script after the oracle's call."""


class Oracle:
    def __init__(self, call_index):
        self.skip_count, self.outcome = call_index, None

    def register_module(self, module):
        self.exit_stack.callback(sys.modules.pop, module.__name__)

    def handle_call(self, call):
        if self.skip_count:
            self.skip_count -= 1
            return
        if call.is_map:
            self.outcome = [format_result(call, call.function(item)) for item in list(*call.args)]
        else:
            try:
                result = call.function(*call.args, **call.kwargs)
            except call.catch as error:
                result = error
            self.outcome = format_result(call, result)
        raise CallFinished


@functools.cache
def compute_expected_outcomes(script):
    code = compile(script.source, script.name, "exec")
    outcomes = []
    while True:
        oracle, main_module = Oracle(len(outcomes)), types.ModuleType("__main__")
        with isolate_script(oracle, main_module), contextlib.suppress(CallFinished):
            exec(code, vars(main_module))
        if oracle.outcome is None:
            return outcomes
        outcomes.append(oracle.outcome)


class PoolHandler:
    """Submits each call. `outcomes` gets a line number and an outcome for each, in order."""

    def __init__(self, pool):
        self.pool, self.pending, self.outcomes = pool, [], []

    def register_module(self, module):
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)
        self.exit_stack.callback(sys.modules.pop, module.__name__)
        self.exit_stack.callback(cloudpickle.unregister_pickle_by_value, module)

    def handle_call(self, call):
        method = self.pool.map if call.is_map else self.pool.submit
        try:
            self.pending.append((call, method(call.function, *call.args, **call.kwargs)))
        except Exception as error:
            self.pending.append((call, raise_error(error)))

    async def collect_outcomes(self):
        while self.pending:
            call, awaitable = self.pending.pop(0)
            try:
                try:
                    result = await awaitable
                except call.catch as error:
                    result = error
                if call.is_map:
                    outcome = [format_result(call, item) for item in result]
                else:
                    outcome = format_result(call, result)
            except Exception as error:
                outcome = f"unexpected {error!r}"
            self.outcomes.append((call.line_number, outcome))


async def raise_error(error):
    raise error


async def run_in_pool(script, pool, main_module):
    """Waits for the jobs after each top-level statement, so only those of a loop are pending together."""
    vars(main_module).clear()
    main_module.__init__("__main__")
    handler, flags = PoolHandler(pool), 0
    with isolate_script(handler, main_module):
        for statement in ast.parse(script.source).body:
            code = compile(ast.Module([statement], []), script.name, "exec", flags)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            exec(code, vars(main_module))
            await handler.collect_outcomes()
    return handler.outcomes


def list_differences(script, actual_outcomes):
    pairs = zip(actual_outcomes, compute_expected_outcomes(script), strict=True)
    return [
        f"{script.name}:{line_number}: actual={actual}, expected={expected}"
        for (line_number, actual), expected in pairs
        if actual != expected
    ]


async def find_differences(scripts, pool):
    """The scripts share `pool` and one `__main__`, so anything that leaks between them is a difference."""
    main_module, differences = types.ModuleType("__main__"), []
    for script in scripts:
        differences += list_differences(script, await run_in_pool(script, pool, main_module))
    return differences
