"""A worker's copy of the state. Each public function here is sent to it as an ordinary job."""

import marshal
import sys
from contextlib import AbstractContextManager, nullcontext
from inspect import iscoroutinefunction
from time import perf_counter
from types import CoroutineType, MethodType, SimpleNamespace
from typing import Any

from anyworker.errors import StartupError
from anyworker.serialization import buffers, decoder, ownership
from anyworker.serialization.state import decode_state, encode_state
from anyworker.state import defaultdicts, frames, guard, methods, release
from anyworker.state.digest import compute_digest
from anyworker.worker import script
from anyworker.worker.port import get_port


class Namespace(SimpleNamespace):
    """Unlike its base, it can be guarded."""


class ScriptSelf:
    def __init__(self) -> None:
        self.state: Any = Namespace()


_class: type = ScriptSelf
_state: Any = None
_backup: Any = None  # The copy from before a reload, until the log has been replayed.


def prepare_class(cls: type) -> None:
    global _class
    _class = cls
    ownership.freeze_initializer_state()


async def prepare_script(source: script.Source) -> None:
    await script.load(source)
    prepare_class(ScriptSelf)


async def build_state(*args: Any, **kwargs: Any) -> list[methods.Method]:
    global _state
    if _class is ScriptSelf:
        found = methods.find_script_methods(_get_script_globals())
    else:
        found = methods.find_class_methods(_class)
    _state = _class(*args, **kwargs)
    setup = getattr(_class, "setup", None)
    if iscoroutinefunction(setup) and not hasattr(setup, methods.MARK):
        await _state.setup()
    send_checkpoint()
    return found


def run_query(name: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        value = _get_method(name)(*args, **kwargs)
    finally:
        if defaultdicts.insertions:
            defaultdicts.undo_insertions()
    if type(value) is CoroutineType:
        return release.start_query(value)
    return release.poll_released_queries(value) if release.released else value


def run_command(name: str, is_replayed: bool, /, *args: Any, **kwargs: Any) -> Any:
    """After a failure, the caller has the state loaded again before it uses this worker."""

    def finish_command(value: Any) -> Any:
        if not is_replayed:
            send_checkpoint()
            return value
        _protect_state()
        if digest := compute_digest(value):
            get_port().send(frames.DIGEST, marshal.dumps(digest))
        return value

    async def await_command(coroutine: Any) -> Any:
        with track_creations():
            value = await coroutine
        return finish_command(value)

    def track_creations() -> AbstractContextManager[None]:
        return defaultdicts.CreationTracker(_state, args, kwargs) if is_replayed else nullcontext()

    guard.allow_changes()
    with track_creations():
        value = _get_method(name)(*args, **kwargs)
    return await_command(value) if type(value) is CoroutineType else finish_command(value)


def load_state(state: Any) -> None:
    global _state, _backup
    _state, _backup = state, None
    defaultdicts.track_state(state)
    _protect_state()


def reload_state(state: Any) -> None:
    global _backup
    previous = _state
    load_state(state)
    _backup = previous


async def replay_commands(calls: list[list[Any]]) -> None:
    global _backup
    guard.allow_changes()
    for index, (name, templates, body, digest) in enumerate(calls):
        try:
            values = decoder.decode_values(templates, body)
            args, kwargs = (values, {}) if type(values) is tuple else values
            with defaultdicts.CreationTracker(_state, args, kwargs):
                if type(value := _get_method(name)(*args, **kwargs)) is CoroutineType:
                    value = await value
        except MemoryError:
            raise
        except Exception as error:
            raise _report_divergence(index, name, f"raised {error!r}") from error
        if compute_digest(value) != digest:
            raise _report_divergence(index, name, "returned a different result")
    _backup = None
    _protect_state()


def send_checkpoint() -> None:
    """Continues with the decoded copy: that proves it can be decoded, and is what other workers will have."""
    start_time = perf_counter()
    guard.allow_changes()
    body = encode_state(_state)
    load_state(None)  # Frees the previous copy first.
    load_state(decode_state(body))
    port = get_port()
    attached = body if len(body) < buffers.LARGE_BYTES else port.attach([body])
    port.send(frames.STATE, attached, perf_counter() - start_time)


def recover_state(uses_backup: bool) -> None:
    if uses_backup:
        load_state(_backup)
    send_checkpoint()


def _report_divergence(index: int, name: str, outcome: str) -> StartupError:
    description = (
        f"The command {name} succeeded once, but {outcome} when it was replayed. Either it is not "
        "deterministic and must not have replay=True, or it depended on a change that a query had made."
    )
    get_port().send(frames.DIVERGED, marshal.dumps((index, description)))
    return StartupError(description)


def _protect_state() -> None:
    guard.protect_objects(_state, *([getattr(_state, "state", None)] if _class is ScriptSelf else []))


def _get_script_globals() -> dict[str, Any]:
    return vars(sys.modules[script.MODULE_NAME])


def _get_method(name: str) -> Any:
    if _class is not ScriptSelf:
        return getattr(_state, name)
    namespace = _get_script_globals()
    queries = namespace.get("queries", ())
    return MethodType((queries if name in queries else namespace["commands"])[name], _state)
