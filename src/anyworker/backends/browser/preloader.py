"""In a worker: importing packages for a snapshot, and recording what those imports depended on."""

import gc
import json
import os
import random
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import source_hash
from itertools import islice
from traceback import walk_stack
from typing import Any

CHECKED_HASH_FLAGS = (0b11).to_bytes(4, "little")


class Preloader:
    def __init__(self) -> None:
        self._variables: dict[str, str | None] = {}
        self._uses_working_directory = False
        self._entropy: set[int] = set()
        self._unseeded: dict[int, random.Random] = {}
        self._bit_generators: list[Any] = []
        self._initial_modules = set(sys.modules)

    def import_modules(self, names: str) -> str:
        """Returns why a snapshot cannot hold them, if it cannot."""
        path = list(sys.path)
        with ExitStack() as patches:
            for owner, name, value in self._create_patches():
                patches.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            try:
                for name in names.split():
                    import_module(name)
            except BaseException as error:
                return repr(error)
        return "" if sys.path == path else "it changes sys.path"

    def _create_patches(self) -> list[tuple[object, str, object]]:
        get_variable, seed, variables = type(os.environ).__getitem__, random.Random.seed, dict(os.environ)

        def record_variable(environ: Any, name: Any) -> Any:
            self._variables.setdefault(os.fsdecode(name), variables.get(os.fsdecode(name)))
            return get_variable(environ, name)

        def record_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = generator
            seed(generator, a, version)

        def record_entropy(size: int) -> bytes:
            self._entropy.add(int.from_bytes(data := os.urandom(size)))
            return data

        def record_working_directory() -> str:
            modules = (frame.f_code for frame, _ in walk_stack(None) if frame.f_code.co_name == "<module>")
            self._uses_working_directory |= any(
                "site-packages" in code.co_filename for code in islice(modules, 1)
            )
            return get_working_directory()

        get_working_directory = os.getcwd
        return [
            (os, "getcwd", record_working_directory),
            (type(os.environ), "__getitem__", record_variable),
            (random.Random, "seed", record_seed),
            (random, "_urandom", record_entropy),  # numpy seeds from `secrets`, which calls this.
            (sys, "dont_write_bytecode", False),
        ]

    def finish(self) -> str:
        """Returns, as JSON, what the imports depended on. See `Snapshot`."""
        if module := sys.modules.get("numpy.random.bit_generator"):
            self._bit_generators = [
                each
                for each in gc.get_objects()
                if issubclass(type(each), module.BitGenerator)
                and type(entropy := getattr(each.seed_seq, "entropy", None)) is int
                and entropy in self._entropy
            ]
        added = [name for name in sys.modules if name not in self._initial_modules]
        for name in added:
            _validate_bytecode_by_hash(get_module_spec(name))
        variables = {name: [value, os.environ.get(name)] for name, value in self._variables.items()}
        return json.dumps(
            [variables, [name for name in added if "." not in name], self._uses_working_directory]
        )

    def reseed_generators(self) -> None:
        """After a restore. A generator that was given a seed keeps it, as after a plain import."""
        random.seed()
        for generator in self._unseeded.values():
            generator.seed()
        for bit_generator in self._bit_generators:
            bit_generator.__init__()


def get_module_spec(name: str) -> Any:
    """Without triggering a lazy module. None for an alias, or for what is no module."""
    module = sys.modules[name]
    spec = (
        object.__getattribute__(module, "__dict__").get("__spec__")
        if issubclass(type(module), type(sys))
        else None
    )
    return spec if getattr(spec, "name", None) == name and spec.has_location else None  # type: ignore[union-attr]


def _validate_bytecode_by_hash(spec: Any) -> None:
    """As PEP 552 defines. The default is a timestamp, which differs on each visit."""
    if spec and spec.cached and spec.cached != spec.origin and os.path.isfile(spec.cached):
        with open(spec.origin, "rb") as source, open(spec.cached, "r+b") as bytecode:
            bytecode.seek(4)
            bytecode.write(CHECKED_HASH_FLAGS + source_hash(source.read()))


preloader = Preloader()
