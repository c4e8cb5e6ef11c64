"""Context manager support, sync and async, for classes whose `close()` returns a promise."""

from abc import ABC, abstractmethod
from typing import Self

from anyworker.promise.promise import Promise


class Closeable(ABC):
    @abstractmethod
    def close(self) -> Promise[None]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close().result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
