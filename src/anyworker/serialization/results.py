"""Encoding what comes back from a worker: values and failures."""

import builtins
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable
from types import AsyncGeneratorType, FunctionType, GeneratorType, ModuleType
from typing import Any

from anyworker.errors import RemoteError, SerializationError, WorkerTraceback
from anyworker.serialization import definitions, identity, skeletons
from anyworker.serialization.buffers import ATOMS, LARGE_BYTES, PROTOCOL, Attach, Body, Received, load_block
from anyworker.serialization.diagnostics import explain_failure
from anyworker.serialization.pickler import Pickler, can_pickle
from anyworker.serialization.reducers import Reducer, Reduction

Outcome = tuple[Any, BaseException | None]


reducers: dict[type, Reducer] = {}  # For all that this worker returns.
failure_annotators: list[Callable[[BaseException], None]] = []  # A backend adds notes with these.


class ResultPickler(Pickler):
    custom_reducers = reducers
    write_state = staticmethod(definitions.write_returned_state)
    _namespaces: dict[int, dict[str, Any]] | None = None

    def reduce_definition(self, definition: Any) -> Any:
        known = identity.find_identity(definition)
        if known and known.is_from_caller and (isinstance(definition, type) or _has_name(definition)):
            return identity.get_object, (known.token,)  # The caller's own, whatever the job did to its copy.
        return super().reduce_definition(definition)

    def reduce_skeleton(self, definition: Any) -> Any:
        if isinstance(definition, ModuleType):
            return ModuleType, (definition.__name__,)
        return super().reduce_skeleton(definition)

    def get_function_token(self, function: FunctionType) -> None:
        return None

    def describe_namespace(self, function: FunctionType) -> Any:
        """A new dict for each namespace, so that a returned function does not change the caller's globals."""
        fields = skeletons.describe_namespace(function.__globals__)
        if fields[0].startswith(skeletons.IMPORTED):
            return fields
        self._namespaces = self._namespaces or {}
        new = {"__name__": fields[1], "__package__": fields[2], "__builtins__": Reduction(vars, builtins)}
        return self._namespaces.setdefault(id(function.__globals__), new)


def _has_name(definition: Any) -> bool:
    return "<" not in getattr(definition, "__qualname__", "") and not getattr(definition, "__closure__", None)


class _FailurePickler(ResultPickler):
    def replace_error_parts(self, parts: Any) -> Any:
        """An error is worth more than the lock that it holds, so that goes as its repr."""
        if isinstance(parts, dict):
            return dict(zip(parts, self.replace_error_parts(tuple(parts.values())), strict=True))
        return tuple(part if _holds_errors(part) or can_return(part) else repr(part) for part in parts)


def _holds_errors(part: object) -> bool:
    members = part if isinstance(part, list | tuple) else [part]
    return all(isinstance(member, BaseException) for member in members)


def can_return(value: object) -> bool:
    return can_pickle(ResultPickler(), value)


def encode_value(value: Any, attach: Attach) -> Body:
    if type(value) in ATOMS and value.__sizeof__() <= LARGE_BYTES:
        return pickle.dumps(value, PROTOCOL)
    try:
        return ResultPickler(attach).encode(value)
    except Exception as error:
        raise explain_result_failure(value, error) from error


def explain_result_failure(value: object, error: Exception) -> SerializationError:
    if isinstance(value, GeneratorType | AsyncGeneratorType):
        return SerializationError(
            f"Cannot send the result, of type {type(value).__name__}. To receive the values that a function "
            "yields, use pool.submit_generator(fn, ...), or return a list."
        )
    return explain_failure([("the result", value)], can_return, error)


def decode_value(body: Received, job: str) -> Outcome:
    try:
        return load_block(body), None
    except BaseException as error:
        return None, explain_decode_failure(error, job)


def explain_decode_failure(cause: BaseException, job: str) -> SerializationError:
    if isinstance(cause, KeyboardInterrupt):
        raise cause
    error = SerializationError(f"Cannot decode the result of {job}: {cause!r}")
    error.__cause__ = cause
    return error


def encode_failure(error: BaseException) -> bytes:
    """The text travels apart from the pickle, so that it arrives whatever happens to that."""
    for annotate in failure_annotators:
        annotate(error)
    described = traceback.TracebackException.from_exception(error)
    while described.stack and _is_ours(described.stack[0].filename):
        del described.stack[0]
    try:
        pickled = None if _is_control_flow(error) else _FailurePickler().encode_bytes(error)
    except BaseException:
        pickled = None
    return marshal.dumps((f"{type(error).__qualname__}: {described}", "".join(described.format()), pickled))


def _is_control_flow(error: BaseException) -> bool:
    """Raised in the caller, these would look like the end of the caller's own task or generator."""
    return isinstance(error, (GeneratorExit, getattr(sys.modules.get("asyncio"), "CancelledError", ())))


def _is_ours(filename: str) -> bool:
    """By its code, since in a compiled wheel `__file__` differs from the names in a traceback."""
    return filename.startswith(_is_ours.__code__.co_filename[: -len("serialization/results.py")])


def describe_failure(body: Received) -> tuple[str, str]:
    """One line, and the whole traceback."""
    summary, text, _ = marshal.loads(body)
    return summary, text


def decode_error(was_raised: bool, body: Received, job: str) -> BaseException:
    """Unless the job raised it, it is a failure to decode the job or to encode its result."""
    return _decode_raised(body, job) if was_raised else _decode_serialization_error(body, job)


def add_note(error: BaseException, note: str) -> None:
    object.__setattr__(error, "__notes__", [*getattr(error, "__notes__", ()), note])  # It may be frozen.


def _decode_raised(body: Received, job: str) -> BaseException:
    summary, text, pickled = marshal.loads(body)
    try:
        loaded = load_block(pickled)
    except Exception:
        loaded = None
    error = loaded if isinstance(loaded, BaseException) else RemoteError(summary)
    object.__setattr__(error, "__cause__", WorkerTraceback(f"in {job}\n{text.rstrip()}"))
    return error


def _decode_serialization_error(body: Received, job: str) -> BaseException:
    """Only the caller knows what the job is called."""
    summary, text = describe_failure(body)
    error = SerializationError(f"{job}: {summary.removeprefix('SerializationError: ')}")
    error.__cause__ = WorkerTraceback(f"in {job}\n{text.rstrip()}")
    return error
