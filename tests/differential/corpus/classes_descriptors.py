import functools

from tests.differential.calls import submit

registered_names = []


class Field:
    def __set_name__(self, owner, name):
        self.key = f"_{name}"
        self.write_count = 0
        registered_names.append(name)

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.key)

    def __set__(self, instance, value):
        self.write_count += 1
        setattr(instance, self.key, value)


class Box:
    width = Field()

    @property
    def area(self):
        """The area."""
        return self.width**2

    @area.setter
    def area(self, value):
        self.width = int(value**0.5)

    @classmethod
    def create_box(cls):
        return cls()

    @staticmethod
    def get_unit():
        return "m"

    set_default = functools.partialmethod(lambda self, area: setattr(self, "area", area), 9)


def measure_box():
    box = Box.create_box()
    box.set_default()
    return box.area, Box.area.__doc__, box.get_unit(), Box.width.write_count, registered_names


submit(measure_box)
submit(measure_box)
Box().width = 1
submit(measure_box)
