"""Decoding in a worker."""

import marshal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyworker.serialization import definitions, shared
from anyworker.serialization.buffers import Received, load_block
from anyworker.serialization.definitions import State
from anyworker.serialization.templates import install_templates

MAX_FUNCTIONS = 256

Writes = list[tuple[Any, State, bool]]

_functions: dict[bytes, tuple[tuple[bytes, ...], Any]] = {}


def decode_values(templates: tuple[bytes, ...], body: Received) -> Any:
    if templates:
        install_templates(templates)
    return load_block(body)


def decode_shared_value(templates: tuple[bytes, ...], body: Received) -> Any:
    return decode_values(templates, memoryview(body).toreadonly())


def decode_function(encoded: bytes) -> Any:
    """It has no variables, so one decoded copy serves every job."""
    if (cached := _functions.get(encoded)) is None:
        templates, body = marshal.loads(encoded)
        if len(_functions) >= MAX_FUNCTIONS:
            _functions.clear()
        cached = _functions[encoded] = templates, decode_values(templates, body)
    elif cached[0]:
        install_templates(cached[0])
    return cached[1]


@contextmanager
def log_writes(writes: Writes) -> Iterator[None]:
    definitions.write_log.append(writes)
    try:
        yield
    finally:
        definitions.write_log.pop()


def decode_map_context(templates: tuple[bytes, ...], body: Received) -> tuple[Any, ...]:
    writes: Writes = []
    install_templates(templates)
    with log_writes(writes):
        return templates, writes, load_block(body)


def enter_map_contexts(*numbers: int) -> Any:
    """Other jobs may have run since the last item. Returns the value of the last context: the function."""
    for number in numbers:
        templates, writes, value = shared.get_shared_value(number)
        install_templates(templates)
        for write in writes:
            definitions.write_state(*write)
    return value


def get_templates(encoded_function: bytes) -> tuple[bytes, ...]:
    return _functions[encoded_function][0] if encoded_function else ()
