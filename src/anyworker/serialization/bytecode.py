"""What a function's code refers to. Code objects are immutable, so this is computed once for each."""

import dis
import marshal
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, ModuleType

CACHE_SIZE = 4096
GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
GLOBAL_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")

_by_id: dict[int, "CodeInfo"] = {}


class CodeInfo:
    """It covers nested code too: inner functions, class bodies and generator expressions."""

    def __init__(self, code: CodeType) -> None:
        self.code = code  # Held so that its id, the cache key, is not reused.
        self.marshalled = marshal.dumps(code)  # Unlike cloudpickle's copy, this keeps the file name.
        nested = list(_walk_code(code))
        steps = [(step.opname, step.argval) for each in nested for step in dis.get_instructions(each)]
        self.names = frozenset(name for each in nested for name in each.co_names)
        self.assigned_globals = frozenset(name for kind, name in steps if kind in GLOBAL_WRITES)
        used = self.assigned_globals | {name for kind, name in steps if kind in GLOBAL_READS}
        self.global_names = sorted(used - {"__builtins__"})
        self.rebinds_closure = any(
            kind in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars for kind, name in steps
        )
        self.globals_compared_by_identity = [
            name
            for index, (comparison, _) in enumerate(steps)
            if comparison == "IS_OP"
            for kind, name in steps[index - 2 : index]
            if kind in GLOBAL_READS
        ]
        text = " ".join(text for each in nested for text in each.co_consts if type(text) is str)
        self.query_names = re.findall(r"(?<!\w)@(\w+)", text)  # pandas reads these from the caller's frame.
        # For code that looks up globals by computed names: its attributes, and the words in its literals.
        self.dynamic_names: set[str] | None = None
        if used & {"globals", "eval", "exec", "__main__"} or {"modules", "__name__"} <= self.names:
            self.dynamic_names = {*re.findall(r"\w+", text), *self.names}

    def find_submodules(self, values: Iterable[object]) -> tuple[str, ...]:
        """Those that the code reaches as attributes of these packages, such as `concurrent.futures`."""
        found = [
            value.__name__ for value in values if type(value) is ModuleType and "__path__" in vars(value)
        ]
        package_count = len(found)
        for package in found:  # The list grows during the loop.
            for name in sorted(f"{package}.{attribute}" for attribute in self.names):
                if sys.modules.get(name) or name in getattr(sys, "lazy_modules", ()):
                    found.append(name)
        return tuple(found[package_count:])


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _walk_code(constant)


def analyze_code(code: CodeType) -> CodeInfo:
    if (info := _by_id.get(id(code))) is None:
        if len(_by_id) >= CACHE_SIZE:
            _by_id.clear()
        info = _by_id[id(code)] = CodeInfo(code)
    return info


@lru_cache(CACHE_SIZE)
def load_code(marshalled: bytes) -> CodeType:
    return marshal.loads(marshalled)  # type: ignore[no-any-return]
