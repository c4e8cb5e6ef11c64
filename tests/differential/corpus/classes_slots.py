from tests.differential.calls import submit


class Point:
    __slots__ = ("__hidden", "x")

    def __init__(self):
        self.x, self.__hidden = [1], 2

    def get_hidden(self):
        return self.__hidden


class NamedPoint(Point):
    __slots__ = "name"


def describe_point(point):
    point.x.append(2)
    return point.x, point.get_hidden(), hasattr(point, "__dict__"), hasattr(point, "name"), point.__slots__


submit(describe_point, Point())
submit(describe_point, NamedPoint())
submit(setattr, Point(), "other", 1, catch=AttributeError, observe=type)
