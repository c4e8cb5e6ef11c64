"""The ways to give a pool work, with one set of options."""

from collections.abc import AsyncIterable, Callable, Coroutine, Hashable, Iterable, Sized
from typing import Any, Literal, ParamSpec, TypeVar, overload

from anyworker.errors import Closed, SerializationError
from anyworker.pool import bars
from anyworker.pool.engine import Engine, track_share
from anyworker.pool.feeder import Feeder
from anyworker.pool.generator import GeneratorJob, GeneratorStream
from anyworker.pool.job import PoolJob
from anyworker.pool.map import MapDriver
from anyworker.pool.priority_queue import JobOptions
from anyworker.pool.scheduler import PoolScheduler
from anyworker.pool.source import SEQUENCE_TYPES, InputReader, zip_inputs
from anyworker.pool.stream import MapStream, Stream
from anyworker.promise.promise import Promise, add_listener
from anyworker.serialization.encoder import Encoder
from anyworker.serialization.maps import MapEncoder
from anyworker.validation import validate_callable, validate_integer, validate_number, validate_seconds
from anyworker.worker import protocol
from anyworker.worker.environment import encode_environment

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
R = TypeVar("R")
Async = Coroutine[Any, Any, R]
Raise = Literal["raise"]
Errors = Literal["raise", "return"]

UNCHANGED: Any = type("Keep", (), {"__repr__": lambda _: "..."})()


class Submitter:
    def __init__(
        self,
        engine: Engine[PoolScheduler[Any]],
        encoder: Encoder,
        owner: object,
        options: JobOptions,
        key: Hashable,
    ) -> None:
        self._engine = engine
        self._encoder = encoder
        self._owner = owner  # The pool closes itself when nobody holds this.
        self._options = options
        self._key = key

    @property
    def closed(self) -> bool:
        """Whether the pool refuses new jobs."""
        return self._engine.is_closed

    def options(
        self,
        *,
        timeout: float | None = UNCHANGED,
        retries: int = UNCHANGED,
        priority: float = UNCHANGED,
        key: Hashable = UNCHANGED,
    ) -> "Submitter":
        """The same pool, with these options for whatever is submitted through the result.

        timeout: seconds from a job's start until it is stopped.
        retries: how often to run it again if it raises, times out or loses its worker.
        priority: higher goes first; the default is 0.
        key: a newer job with the same key rejects the older with `Superseded`.
        """
        old = self._options
        if timeout is not UNCHANGED and timeout is not None:
            timeout = validate_seconds("timeout", timeout)
        options = JobOptions(
            old.timeout if timeout is UNCHANGED else timeout,
            old.retries if retries is UNCHANGED else validate_integer("retries", retries, 0),
            old.priority if priority is UNCHANGED else validate_number("priority", priority),
            old.has_key if key is UNCHANGED else key is not None,
        )
        try:
            hash(key)
        except TypeError:
            raise TypeError(f"key must be hashable, such as a string, not {key!r}") from None
        return Submitter(
            self._engine, self._encoder, self._owner, options, self._key if key is UNCHANGED else key
        )

    @overload
    def submit(self, fn: Callable[P, Async[R]], /, *args: P.args, **kwargs: P.kwargs) -> Promise[R]: ...
    @overload
    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Promise[R]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
        """Run `fn(*args, **kwargs)` in a worker. The function and its arguments are copied now."""
        engine = self._engine
        if not callable(fn):
            validate_callable("fn", fn)
        if engine.is_closed:
            return Promise.reject(Closed("The pool is closed, and takes no more jobs"))
        try:
            function, packet = self._encoder.encode_call(fn, args, kwargs)
        except SerializationError as error:
            return Promise.reject(error)
        job = PoolJob(
            engine, function, packet, self._options, next(engine.sequence_numbers), encode_environment()
        )
        if self._key is not None:
            engine.supersede(self._key, job)
        engine.submit(job)
        return job.promise

    @overload
    def submit_generator(
        self, fn: Callable[P, AsyncIterable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[R]: ...
    @overload
    def submit_generator(
        self, fn: Callable[P, Iterable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Stream[R]: ...
    def submit_generator(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Run a plain or async generator as one job, and iterate over its values while it runs.

        A slow reader pauses the job. Closing the stream or the pool stops it.
        """
        engine = self._engine
        validate_callable("fn", fn)
        if engine.is_closed:
            raise Closed("The pool is closed, and takes no more jobs")
        function, packet = self._encoder.encode_call(fn, args, kwargs)
        number = next(engine.sequence_numbers)
        job = GeneratorJob(
            engine, function, packet, self._options, number, encode_environment(), protocol.GENERATOR
        )
        stream: Stream[Any] = GeneratorStream(engine, job, self._owner)
        engine.generator_jobs.add(job)
        add_listener(job.promise, lambda _: engine.generator_jobs.discard(job))
        if self._key is not None:
            engine.supersede(self._key, job)
        engine.submit(job)
        if engine.is_closed:  # Another thread has closed it meanwhile.
            engine.stop_generators()
        return stream

    @overload
    def map(
        self, fn: Callable[[T], Async[R]], iterable: Iterable[T], *, progress: Any = ..., errors: Raise = ...
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self, fn: Callable[[T], R], iterable: Iterable[T], *, progress: Any = ..., errors: Raise = ...
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self, fn: Callable[[T], Async[R]], iterable: Iterable[T], *, progress: Any = ..., errors: Errors
    ) -> Promise[list[R | BaseException]]: ...
    @overload
    def map(
        self, fn: Callable[[T], R], iterable: Iterable[T], *, progress: Any = ..., errors: Errors
    ) -> Promise[list[R | BaseException]]: ...
    @overload
    def map(
        self,
        fn: Callable[[T, U], Async[R]],
        iterable: Iterable[T],
        iterable2: Iterable[U],
        /,
        *,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self,
        fn: Callable[[T, U], R],
        iterable: Iterable[T],
        iterable2: Iterable[U],
        /,
        *,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self,
        fn: Callable[..., Async[R]],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        iterable3: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self,
        fn: Callable[..., R],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        iterable3: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Promise[list[R]]: ...
    @overload
    def map(
        self,
        fn: Callable[..., Async[R]],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Errors,
    ) -> Promise[list[R | BaseException]]: ...
    @overload
    def map(
        self,
        fn: Callable[..., R],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        progress: Any = ...,
        errors: Errors,
    ) -> Promise[list[R | BaseException]]: ...
    def map(
        self, fn: Any, iterable: Any, *iterables: Any, progress: Any = False, errors: Errors = "raise"
    ) -> Promise[Any]:
        """`fn(item)` for every item, as a list in the same order.

        With several iterables, `fn` gets an argument from each, until the shortest ends.
        The first failure rejects it and cancels the rest. With `errors="return"`, failures are in the list.
        """
        _validate_map(fn, (iterable, *iterables), progress, errors)
        if iterables:
            iterable = zip(iterable, *iterables, strict=False)
        items = iterable if type(iterable) in (range, tuple) else list(iterable)
        try:
            feeder = self._create_feeder(fn, items, len(items), progress, errors, bool(iterables))
        except (Closed, SerializationError) as error:
            return Promise.reject(error)
        MapDriver(feeder)
        return feeder.promise

    @overload
    def stream(
        self,
        fn: Callable[[T], Async[R]],
        iterable: Iterable[T],
        *,
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T], R],
        iterable: Iterable[T],
        *,
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T], Async[R]],
        iterable: Iterable[T],
        *,
        ordered: bool = ...,
        indexed: Literal[True],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T], R],
        iterable: Iterable[T],
        *,
        ordered: bool = ...,
        indexed: Literal[True],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T], object],
        iterable: Iterable[T],
        *,
        ordered: bool = ...,
        indexed: bool = ...,
        progress: Any = ...,
        errors: Errors = ...,
    ) -> Stream[Any]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T, U], Async[R]],
        iterable: Iterable[T],
        iterable2: Iterable[U],
        /,
        *,
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[[T, U], R],
        iterable: Iterable[T],
        iterable2: Iterable[U],
        /,
        *,
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[..., Async[R]],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        iterable3: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[..., R],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        iterable3: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        ordered: bool = ...,
        indexed: Literal[False] = ...,
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        fn: Callable[..., Async[R]],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        ordered: bool = ...,
        indexed: Literal[True],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self,
        fn: Callable[..., R],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        ordered: bool = ...,
        indexed: Literal[True],
        progress: Any = ...,
        errors: Raise = ...,
    ) -> Stream[tuple[int, R]]: ...
    @overload
    def stream(
        self,
        fn: Callable[..., object],
        iterable: Iterable[Any],
        iterable2: Iterable[Any],
        /,
        *iterables: Iterable[Any],
        ordered: bool = ...,
        indexed: bool = ...,
        progress: Any = ...,
        errors: Errors = ...,
    ) -> Stream[Any]: ...
    def stream(
        self,
        fn: Any,
        iterable: Any,
        *iterables: Any,
        ordered: bool = True,
        indexed: bool = False,
        progress: Any = False,
        errors: Errors = "raise",
    ) -> Stream[Any]:
        """Like `map`, but an iterator for `for` or `async for` that reads only a little ahead."""
        inputs = iterable, *iterables
        _validate_map(fn, inputs, progress, errors)
        has_total = progress is not False and all(isinstance(each, Sized) for each in inputs)
        total = min(map(len, inputs)) if has_total else None
        items = zip_inputs(inputs) if iterables else iterable
        feeder = self._create_feeder(fn, items, total, progress, errors, bool(iterables), is_lazy=True)
        return MapStream(feeder, InputReader(feeder.items), total, ordered, indexed, self._owner)

    def _create_feeder(
        self,
        fn: Callable[..., object],
        items: Any,
        total: int | None,
        progress: object,
        errors: Errors,
        unpacks_items: bool,
        is_lazy: bool = False,
    ) -> Feeder:
        if self._engine.is_closed:
            raise Closed("The pool is closed, and takes no more jobs")
        encoder = MapEncoder(self._encoder, fn, track_share, unpacks_items)
        if type(items) in SEQUENCE_TYPES:
            items = encoder.index_if_aliased(items)
        if not is_lazy:
            items = encoder.capture_items(0, items, is_whole_input=True)
        feeder = Feeder(self._engine, encoder, items, self._options, errors == "return")
        if progress is not False:
            bars.show_progress(feeder.promise, encoder.function.name, total, progress)
        if self._key is not None:
            self._engine.supersede(self._key, feeder)
        return feeder


def create_stream_feeder(submitter: Submitter, fn: Callable[..., object]) -> Feeder:
    """For a stream whose input is no Python iterable."""
    return submitter._create_feeder(fn, None, None, False, "raise", False, is_lazy=True)


def _validate_map(fn: object, iterables: Iterable[object], progress: object, errors: object) -> None:
    validate_callable("fn", fn)
    for iterable in iterables:
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(
                f"iterable must be something that a plain `for` can go through, not {iterable!r:.80}"
            )
    bars.validate_progress(progress)
    if errors not in ("raise", "return"):
        raise ValueError(f'errors must be "raise" or "return", not {errors!r}')
