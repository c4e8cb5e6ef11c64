"""`StateWorker`: one object, copied to several workers, queried in parallel and changed in order."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, get_origin, overload

from anyworker.backends import native
from anyworker.backends.interface import Setup
from anyworker.errors import AnyworkerError, Closed, SerializationError
from anyworker.pool import lifetime
from anyworker.pool.context_manager import WorkerContextManager
from anyworker.pool.pool import MAX_WORKERS
from anyworker.pool.start_workers import locate_script
from anyworker.promise.executors import internal_executor
from anyworker.promise.promise import Promise, add_listener, get_rejection
from anyworker.serialization.encoder import Encoder, encode_internal_function
from anyworker.state import replica
from anyworker.state.coordinator import Coordinator, StateStats
from anyworker.state.history import Encoded
from anyworker.state.methods import Method
from anyworker.validation import validate_arguments, validate_flag, validate_integer, validate_names

T = TypeVar("T")
Path = str | os.PathLike[str]


class StateWorker(WorkerContextManager, Generic[T]):
    """Made by `create`. It has a method that returns a promise for each query and command."""

    def __init__(
        self, coordinator: Coordinator, encoder: Encoder, source_name: str, methods: Iterable[Method]
    ) -> None:
        self._coordinator, self._engine = coordinator, coordinator.engine
        self._source_name = source_name
        self._owner = lifetime.Owner(self._engine)
        for method in methods:
            setattr(self, method.name, _RemoteMethod(coordinator, encoder, method, self._owner))

    @overload
    @staticmethod
    def create(
        source: type[T],
        args: Sequence[Any] = ...,
        *,
        kwargs: Mapping[str, Any] | None = ...,
        max_workers: int | None = ...,
        graceful_query_cancellation: bool = ...,
        packages: Sequence[str] = ...,
    ) -> "Promise[StateWorker[T]]": ...
    @overload
    @staticmethod
    def create(
        source: Path,
        *,
        max_workers: int | None = ...,
        graceful_query_cancellation: bool = ...,
        packages: Sequence[str] = ...,
    ) -> "Promise[StateWorker[Any]]": ...
    @staticmethod
    def create(
        source: type | Path,
        args: Sequence[Any] = (),
        *,
        kwargs: Mapping[str, Any] | None = None,
        max_workers: int | None = None,
        graceful_query_cancellation: bool = True,
        packages: Sequence[str] = (),
    ) -> "Promise[StateWorker[Any]]":
        """Build `source(*args, **kwargs)` in a worker, or load a script that has `queries` and `commands`.

        max_workers: the most that run at once. The default is the number of CPUs that this process may use.
        graceful_query_cancellation: whether a superseded query runs to its end, or has its worker killed.
        packages: Pyodide packages for workers to load, besides the caller's. CPython ignores it.
        """
        limit = native.count_usable_cpus() if max_workers is None else max_workers
        limit = validate_integer("max_workers", limit, 1, MAX_WORKERS)
        is_graceful = validate_flag("graceful_query_cancellation", graceful_query_cancellation)
        packages, args = validate_names("packages", packages), validate_arguments("args", args)
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise TypeError(f"kwargs must be a mapping with string keys, got {kwargs!r:.80}")
        source = get_origin(source) or source
        if not isinstance(source, type | str | os.PathLike):
            raise TypeError(f"source must be a class, or a script's path or URL, not {source!r:.80}")
        if (args or kwargs) and not isinstance(source, type):
            raise TypeError("args and kwargs require a class as source. Initialize a script with a command")
        try:
            return _create_state_worker(source, args, dict(kwargs), limit, is_graceful, packages)
        except AnyworkerError as error:
            return Promise.reject(error)

    def __repr__(self) -> str:
        return f"<StateWorker of {self._source_name}{', closed' if self._engine.is_closed else ''}>"

    def __reduce__(self) -> Any:
        raise TypeError("a StateWorker cannot be pickled or sent to a worker")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Promise[Any]]: ...

    @property
    def typed(self) -> type[T]:
        """This same object. Through it, editors and type checkers know each method's signature."""
        return cast(type[T], self)

    def stats(self) -> StateStats:
        return self._coordinator.get_stats()

    def close(self) -> Promise[None]:
        """Refuse new calls, finish the others, and then end the workers."""
        return self._engine.close()

    def terminate(self) -> Promise[None]:
        """End the workers now. Unfinished calls fail with `Terminated`."""
        return self._engine.terminate()


def _create_state_worker(
    source: type | Path,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    limit: int,
    is_graceful: bool,
    packages: list[str],
) -> Promise[StateWorker[Any]]:
    prepare: Callable[[Any], object]
    details: object
    if isinstance(source, type):
        source_name, prepare, details, directories = (
            source.__name__,
            replica.prepare_class,
            source,
            list[str](),
        )
    else:
        source_name, prepare = os.fspath(source), replica.prepare_script
        details, directories = locate_script(source_name)
    backend = native.create_backend(limit, packages, directories)
    encoder = Encoder(backend.attach)
    labels = [(f"the class {source_name}", source)]
    setup = Setup(encoder.encode_value([prepare, (details,), {}], labels, use_cache=False)[0])
    packet = encoder.encode_arguments(source_name, args, kwargs, is_for_state=True)

    coordinator = Coordinator(backend, setup, limit, is_graceful)
    engine = coordinator.engine
    build = coordinator.create_call(
        encode_internal_function(replica.build_state, source_name), packet, is_command=True
    )
    engine.submit(build)
    created: Promise[Any] = build.promise.then(
        partial(StateWorker, coordinator, encoder, source_name), partial(_terminate_and_fail, coordinator)
    )
    add_listener(
        created, lambda _: get_rejection(created) and internal_executor.post(engine, engine.terminate)
    )  # Cancelled.
    return created


def _terminate_and_fail(coordinator: Coordinator, error: BaseException) -> Promise[Any]:
    return coordinator.engine.terminate().then(lambda _: Promise.reject(error))


class _RemoteMethod:
    def __init__(self, coordinator: Coordinator, encoder: Encoder, method: Method, owner: object) -> None:
        self.__name__, self.__doc__ = method.name, method.doc
        self._coordinator, self._engine = coordinator, coordinator.engine
        self._owner = owner  # The workers stop once this is garbage collected.
        self._is_command = method.kind == "command"
        self._option = method.option
        self._is_replayed = self._is_command and method.option
        self._encoder = Encoder(b"".join) if self._is_replayed else encoder  # A logged call is plain bytes.
        job = (
            partial(replica.run_command, method.name, method.option)
            if self._is_command
            else partial(replica.run_query, method.name)
        )
        self._function = encode_internal_function(job, method.name)

    def __repr__(self) -> str:
        return f"<{'command' if self._is_command else 'query'} {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Promise[Any]:
        engine = self._engine
        if engine.is_closed:
            return Promise.reject(Closed("The StateWorker is closed, and accepts no more calls"))
        try:
            packet = self._encoder.encode_arguments(self.__name__, args, kwargs, is_for_state=True)
            if self._is_replayed and packet.shares:
                raise SerializationError(f"{self.__name__} is replayed, so it cannot take a shared value")
        except SerializationError as error:
            return Promise.reject(error)
        call = self._coordinator.create_call(self._function, packet, self._is_command)
        if self._is_command:
            if self._is_replayed:  # The last item is the result's digest, which the worker sends.
                templates, body = packet.templates, packet.body
                call.log_entry = Encoded(
                    [self.__name__, templates, body, 0], len(body) + sum(map(len, templates)), 0
                )
        elif not self._option:
            call.is_supersedable = False
        engine.submit(call)
        return call.promise
