import enum

from tests.differential.calls import submit


class Access(enum.Flag):
    NONE = 0
    READ = 1
    WRITE = 2
    EXECUTE = 4
    READ_WRITE = READ | WRITE


class Mask(enum.IntFlag, boundary=enum.KEEP):
    LOW = 1
    HIGH = 8


def describe_access(access):
    return repr(access), list(access), ~access, access is Access(access.value), list(Access.__members__)


for access in Access.NONE, Access.READ_WRITE, Access.READ | Access.EXECUTE:
    submit(describe_access, access)
submit(lambda mask: (repr(mask | 2), mask + 1), Mask(25))
submit(lambda: Access.WRITE | Access.EXECUTE, observe=lambda access: access is Access(6))
submit(Access, 64, catch=ValueError)
