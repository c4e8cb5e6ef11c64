import abc
import collections.abc

from tests.differential.calls import submit


class Source(abc.ABC):
    @abc.abstractmethod
    def read_value(self): ...


class Constant(Source):
    def read_value(self):
        return 1


class Unrelated:
    pass


class Digits(collections.abc.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return range(3)[index]


def is_source():
    return issubclass(Unrelated, Source)


submit(Source, catch=TypeError)
submit(lambda: (Constant().read_value(), sorted(Source.__abstractmethods__), list(reversed(Digits()))))
submit(is_source)
submit(lambda: bool(Source.register(Unrelated)))
submit(is_source)
Source.register(Unrelated)
submit(is_source)
