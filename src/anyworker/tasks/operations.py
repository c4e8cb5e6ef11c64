"""`run_step`, `sleep` and `wait_for_signal`, for use in a workflow."""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, ParamSpec, TypeVar, overload

from anyworker.promise.promise import Promise
from anyworker.queue.compose import Step
from anyworker.queue.options import Duration, HandlerPool, to_milliseconds, validate_backoff, validate_pool
from anyworker.stores import codec
from anyworker.tasks.arguments import compute_digest, copy_data
from anyworker.tasks.program import StepCall, StepOptions, require_program
from anyworker.tasks.signatures import get_function_name, get_result_converter
from anyworker.validation import validate_callable, validate_integer, validate_seconds

P = ParamSpec("P")
R = TypeVar("R")


class StepRunner:
    def __init__(self, options: StepOptions) -> None:
        self._options = options

    def options(
        self,
        *,
        attempts: int = 3,
        backoff: Callable[[int], Duration] | Duration | None = None,
        timeout: Duration | None = None,
        pool: HandlerPool | None = None,
    ) -> "StepRunner":
        """`run_step` with these options, which are as for a task."""
        validate_pool(pool)
        seconds = None if timeout is None else validate_seconds("timeout", timeout)
        return StepRunner(
            StepOptions(validate_integer("attempts", attempts, 1), validate_backoff(backoff), seconds, pool)
        )

    @overload
    def __call__(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> Promise[R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Promise[R]: ...
    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Promise[Any]:
        """Run `fn(*args, **kwargs)` on this worker, and store its outcome, so that a replay skips it."""
        program = require_program("run_step")
        validate_callable("fn", fn)
        if isinstance(fn, partial):
            return self(fn.func, *fn.args, *args, **(fn.keywords | kwargs))
        step = Step(get_function_name(fn), fn, self._options.pool, iscoroutinefunction(fn))
        digest = compute_digest(("step", step.name, args, kwargs))  # First, as it refuses a cycle.
        call = StepCall(step, copy_data(args), copy_data(kwargs), self._options)
        return program.run_step(call, digest, get_result_converter(fn))


run_step = StepRunner(StepOptions())


def sleep(duration: Duration) -> Promise[None]:
    """A stored timer. While a workflow waits for it, that occupies no worker."""
    return require_program("sleep").sleep(duration)


def wait_for_signal(name: str, timeout: Duration | None = None) -> Promise[Any]:
    """The value of the next signal with this name. Rejects with `TimeoutError` after `timeout`."""
    program = require_program("wait_for_signal")
    codec.encode_name("name", name)
    return program.wait_for_signal(name, None if timeout is None else to_milliseconds("timeout", timeout))
