import copyreg
import json

from tests.differential.calls import submit


class StreamError(Exception):
    def __init__(self, offset):
        super().__init__(f"at offset {offset}")
        self.offset, self.remainder = offset, (byte for byte in b"ab")


class ReducedError(StreamError):
    def __reduce__(self):
        return ReducedError, (self.offset,)


class ProtocolError(StreamError):
    def __reduce_ex__(self, protocol):
        return ProtocolError, (self.offset,)


copyreg.pickle(StreamError, lambda error: (StreamError, (error.offset,)))


def describe_error(error):
    return repr(error), error.offset, list(error.remainder)


def raise_error(cls):
    raise cls(7)


for cls in StreamError, ProtocolError, ReducedError:
    submit(describe_error, cls(5))
for cls in ProtocolError, ReducedError:
    submit(raise_error, cls, catch=cls, observe=describe_error)
submit(json.loads, "[1,", catch=json.JSONDecodeError, observe=lambda error: (error.pos, error.doc))
