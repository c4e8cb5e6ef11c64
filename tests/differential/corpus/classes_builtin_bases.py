import collections

from tests.differential.calls import submit


class Inventory(dict):
    def __missing__(self, key):
        return fallback


class Meters(float):
    def __new__(cls, value, label=""):
        instance = super().__new__(cls, value)
        instance.label = label
        return instance


Pair = collections.namedtuple("Pair", "left right", defaults=[0])
groups = collections.defaultdict(lambda: [fallback])
for fallback in 1, 2:  # noqa: B007
    submit(lambda inventory: (inventory["a"], inventory["b"], groups["c"]), Inventory(a=0))
submit(lambda length: (length + 1, length.label, type(length) is Meters), Meters(2, "width"))
submit(lambda: Pair(1)._replace(left=2), observe=lambda pair: (pair, type(pair) is Pair))
