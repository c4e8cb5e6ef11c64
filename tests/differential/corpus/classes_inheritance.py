from tests.differential.calls import submit


class Base:
    size = 1

    def list_names(self):
        return ["base"]


class Left(Base):
    size = 1

    def list_names(self):
        return ["left", *super().list_names()]


class Right(Base):
    def list_names(self):
        return ["right", *super().list_names()]


class Child(Left, Right):
    pass


def resize_base():
    Base.size += 10
    return Left.size, Right.size, Child().list_names()


submit(resize_base)
submit(resize_base)
del Left.size
submit(resize_base)
Child.__bases__ = (Right, Left)
submit(resize_base)
