"""Every error that anyworker raises. A job's own exception arrives as itself."""

from collections.abc import Sequence
from datetime import timedelta


class AnyworkerError(Exception):
    """The base of anyworker's errors."""


class Cancelled(AnyworkerError):
    """`cancel()` was called, or the last consumer of the promise went away."""


class Superseded(Cancelled):
    """Newer work made this work pointless."""


class Terminated(AnyworkerError):
    """The workers were ended before the job finished."""


class Closed(AnyworkerError):
    """The call came after `close()` or `terminate()`."""


class JobTimeout(AnyworkerError, TimeoutError):
    """The job ran for longer than its `timeout`, and was stopped."""


class WorkerLost(AnyworkerError):
    """The worker died while it ran this job."""


class StartupError(AnyworkerError):
    """No worker could be started."""


class MissingFile(StartupError, FileNotFoundError):
    """The file that the workers were to run is not there."""


class SerializationError(AnyworkerError):
    """A function, an argument or a result cannot cross between the caller and a worker."""


class RemoteError(AnyworkerError):
    """Stands in for a job's exception that cannot be raised in the caller as itself."""


class AllFailed(AnyworkerError):
    """Nothing succeeded in `Promise.any`, or in a `race` of `start_workers`. `errors` has each failure."""

    errors: Sequence[BaseException] = ()


class WorkerTraceback(Exception):
    """The `__cause__` of a job's exception. Its text is the traceback in the worker."""


class JobFailed(AnyworkerError):
    """A stored job has failed for good. `errors` has the error of each attempt."""

    errors: Sequence[str] = ()


class StoreError(AnyworkerError):
    """A store has failed a call: for example, it is full, or has a format that this version does not know."""


class StoreUnavailable(StoreError):
    """The store cannot be reached or does not answer. The call may have taken effect all the same."""


class Unauthorized(StoreError):
    """The store's credentials are missing, wrong or expired, or do not allow the call."""


class Retry(Exception):
    """Raise it in a task or a handler to run again later. That does not count as a failed attempt."""

    def __init__(self, delay: float | timedelta = 0) -> None:
        if isinstance(delay, timedelta):
            delay = delay.total_seconds()
        if not 0 <= delay < 1e10:
            raise ValueError(f"delay must be 0 or more seconds, not {delay!r}")
        super().__init__(delay)
        self.delay = delay


class Drop(Exception):
    """Raise it in a task or a handler to cancel that task or job."""


class Fail(Exception):
    """Raise it in a handler, with the reason, to fail the job with no retry."""


class WorkflowError(AnyworkerError, Fail):
    """A workflow has broken a rule, or differs from its history. Its job fails with no retry."""
