"""What a differential script imports. The harness decides whether a call runs locally or in a pool."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Call:
    function: Callable
    args: tuple
    kwargs: dict
    observe: Callable
    catch: type | tuple
    is_map: bool
    line_number: int


handler = None  # Set by the harness while a script runs.


def submit(function, /, *args, observe=lambda result: result, catch=(), **kwargs):
    """The outcome is `repr(observe(result))`, evaluated in the caller.

    An exception of the type `catch` counts as the result.
    """
    handler.handle_call(Call(function, args, kwargs, observe, catch, False, sys._getframe(1).f_lineno))


def submit_map(function, items, observe=lambda result: result):
    """The outcomes must not depend on whether the items share one copy of the globals."""
    handler.handle_call(Call(function, (items,), {}, observe, (), True, sys._getframe(1).f_lineno))


def create_by_value_module(name, source):
    """Return a module that no worker can import, and that is registered to be pickled by value."""
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    handler.register_module(module)
    return module
