import enum

from tests.differential.calls import submit


class Status(enum.Enum):
    OPEN = 1
    ACTIVE = 1  # noqa: PIE796
    CLOSED = enum.auto()

    @property
    def label(self):
        return labels[self]

    @classmethod
    def _missing_(cls, value):
        return cls.CLOSED


labels = {Status.OPEN: "open"}
submit(lambda: (list(Status), list(Status.__members__), Status.ACTIVE is Status.OPEN, Status(9)))
submit(lambda status: (status is Status["ACTIVE"], status.label), Status.OPEN)
labels[Status.OPEN] = "changed"
submit(lambda: Status.OPEN.label)
submit(lambda: Status.CLOSED, observe=lambda status: status is Status.CLOSED)
