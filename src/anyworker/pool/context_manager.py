"""`with` and `async with`, for whatever owns workers."""

from abc import ABC, abstractmethod
from typing import Self

from anyworker.promise.promise import Promise


class WorkerContextManager(ABC):
    """Leaving the block closes. Leaving it by an exception, or an interrupt while it closes, terminates."""

    @abstractmethod
    def close(self) -> Promise[None]: ...

    @abstractmethod
    def terminate(self) -> Promise[None]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closing = self.terminate() if kind else self.close()
        try:
            closing.result()
        except RuntimeError:  # Nothing may block here. The work still finishes.
            if not kind:
                raise
        except BaseException:
            self.terminate()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await (self.terminate() if kind else self.close())
        except BaseException:
            self.terminate()
            raise
