from typing import Protocol, runtime_checkable

from tests.differential.calls import submit


@runtime_checkable
class Closable(Protocol):
    def close(self): ...


class File:
    def close(self):
        return "closed"


class Socket(Closable):
    def __init__(self, port):
        self.port = port


submit(lambda: (isinstance(File(), Closable), isinstance(1, Closable), issubclass(File, Closable)))
submit(lambda: Socket(1).port)
submit(Closable, catch=TypeError)
