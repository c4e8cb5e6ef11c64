import enum

from tests.differential.calls import submit


class Code(int, enum.Enum):
    def __new__(cls, number, phrase):
        member = int.__new__(cls, number)
        member._value_, member.phrase = number, phrase
        return member

    FOUND = 200, "found"
    GONE = 410, "gone"


class Coin(enum.Enum):
    def __init__(self, cents, diameter):
        self.cents, self.diameter, self.history = cents, diameter, []

    SMALL = 1, 16


def record_use():
    Coin.SMALL.history.append("job")
    return Coin.SMALL.cents, Coin.SMALL.value, Coin.SMALL.history


submit(lambda: [(code.value, code.phrase, code + 1, Code(code.value) is code) for code in Code])
Code.GONE.phrase = "removed"
submit(lambda code: code.phrase, Code.GONE)
submit(record_use)
submit(record_use)
Coin.SMALL.history.append("caller")
submit(record_use)
