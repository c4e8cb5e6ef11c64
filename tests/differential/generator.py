"""Generates programs that change state in the caller and in jobs, between many submits of a few functions.

`python -m tests.differential.generator SEED` prints one program. ANYWORKER_DIFFERENTIAL_SEEDS sets the number
of seeds that each test uses.
"""

import os
import random
import sys
import textwrap

from tests.differential.harness import Script

# Many of these are equal, so that a cache which compares with `==` gives a wrong answer.
CONSTANTS = ["0", "0.0", "-0.0", "False", "1", "1.0", "True", "None", "'a'", "b'a'", "(1,)", "(True,)"]
GLOBALS = ["first", "second", "third"]
# A location is an expression that can be read and assigned.
FUNCTION_LOCATIONS = ["table['key']", "get_default.value", "get_default.__kwdefaults__['value']"]
CLASS_LOCATIONS = ["Base.value", "Child.value", "instance.value", "record.value", "Color.RED.extra"]
OTHER_LOCATIONS = ["left_cell", "right_cell", "module.value"]
READ_EXPRESSIONS = {
    "get_default.__kwdefaults__['value']": "get_default()",
    "instance.value": "instance.get_value()",
    "left_cell": "get_left_cell()",
    "right_cell": "get_right_cell()",
    "module.value": "module.get_value()",
}

IMPORTS = "from tests.differential.calls import create_by_value_module, submit, submit_map\n"
COMMON_DEFINITIONS = """
def describe_result(values):
    if isinstance(values, NameError):
        return values
    lists = [value for value in values if type(value) is list]
    return values, [[other is value for other in lists].index(True) for value in lists]
"""
DEFINITIONS = {
    "table": "table = {'key': 0}",
    "get_default": "def get_default(*, value=0): return value\nget_default.value = 0",
    "Base Child instance": """
class Base:
    value = 0
    def get_value(self): return self.value
class Child(Base): pass
instance = Child()""",
    "record": """
import dataclasses
@dataclasses.dataclass(slots=True)
class Record:
    value: object
record = Record(0)""",
    "Color": "import enum\nclass Color(enum.Enum): RED = 1\nColor.RED.extra = 0",
    "left_cell right_cell": """
def create_cell(value):
    def set_value(new_value):
        nonlocal value
        value = new_value
    return lambda: value, set_value
get_left_cell, set_left_cell = create_cell(0)
get_right_cell, set_right_cell = create_cell(0)""",
    "module": "module = create_by_value_module('generated', 'value = 0\\ndef get_value(): return value')",
}


def list_seeds(default_count):
    return range(int(os.environ.get("ANYWORKER_DIFFERENTIAL_SEEDS", default_count)))


class ProgramGenerator:
    def __init__(self, seed, locations, suffix=""):
        self.random = random.Random(seed)
        self.global_names = [name + suffix for name in GLOBALS]
        self.function_names = [f"run_job_{index}{suffix}" for index in range(3)]
        location_count = self.random.randint(0, min(4, len(locations)))
        self.locations = self.global_names + self.random.sample(locations, location_count)
        # A program with no mutable value, or with jobs that only read, is the most likely to hit a cache.
        self.list_probability = self.random.choice([0, 0.2, 0.6])
        self.max_write_count = self.random.choice([0, 2, 4])

    def generate_read(self):
        location = self.random.choice(self.locations)
        return READ_EXPRESSIONS.get(location, location)

    def generate_value(self):
        if self.random.random() < 0.35:
            return self.generate_read()
        if self.random.random() < self.list_probability:
            return self.random.choice(["[]", "[]", "[0]", "([],)"])
        return self.random.choice(CONSTANTS)

    def generate_assignment(self, value):
        location = self.random.choice(self.locations)
        return f"set_{location}({value})" if location.endswith("_cell") else f"{location} = {value}"

    def generate_write(self):
        if self.random.random() < self.list_probability:
            return (
                f"match {self.generate_read()}:\n"
                f"    case list(target) | [list(target)]: target.append({self.random.randrange(9)})"
            )
        return self.generate_assignment(self.generate_value())

    def generate_function(self, index, default=None):
        body = [f"global {', '.join(self.global_names)}", f"before = {self.generate_read()}"]
        body += [self.generate_write() for _ in range(self.random.randint(0, self.max_write_count))]
        if self.max_write_count and self.random.random() < 0.3:
            body.append(self.generate_assignment("argument"))
        if index and self.random.random() < 0.5:
            body.append(f"default = {self.random.choice(self.function_names[:index])}(argument)[1]")
        nested_read = self.random.choice(["{}", "(lambda: {})()", "next({} for _ in 'a')"])
        reads = f"{self.generate_read()}, {nested_read.format(self.generate_read())}"
        body.append(f"return before, {reads}, argument, default")
        header = f"def {self.function_names[index]}(argument, default={default or self.generate_value()}):\n"
        return header + textwrap.indent("\n".join(body), "    ")

    def generate_definitions(self):
        roots = {location.replace("[", ".").partition(".")[0] for location in self.locations}
        lines = [source for names, source in DEFINITIONS.items() if roots.intersection(names.split())]
        lines += [f"{name} = {self.random.choice(CONSTANTS)}" for name in self.global_names]
        return lines + [self.generate_function(index) for index in range(len(self.function_names))]

    def generate_submit(self):
        name = self.random.choice(self.function_names)
        function = self.random.choice([name, name, name, f"lambda argument: {name}(argument)"])
        return f"submit({function}, {self.generate_value()}, observe=describe_result)"

    def generate_step(self):
        match self.random.choices(["write", "repeat", "loop", "delete", "redefine"], [6, 3, 2, 1, 1])[0]:
            case "write":
                return [self.generate_write(), self.generate_write(), self.generate_submit()]
            case "repeat":
                call = self.generate_submit()
                return [call, call, self.generate_write(), call]
            case "loop":
                body = f"{self.generate_write()}\n{self.generate_submit()}"
                return ["for _ in range(2):\n" + textwrap.indent(body, "    ")]
            case "delete":
                name, function = (
                    self.random.choice(self.global_names),
                    self.random.choice(self.function_names),
                )
                call = f"submit({function}, 0, observe=describe_result, catch=NameError)"
                return [f"saved = {name}", f"del {name}", call, f"{name} = saved"]
            case _:
                return [self.generate_function(self.random.randrange(3)), self.generate_submit()]

    def generate_program(self, step_count):
        lines = self.generate_definitions()
        for _ in range(step_count):
            lines += self.generate_step()
        return "\n".join(lines) + "\n"


def generate_script(seed):
    generator = ProgramGenerator(seed, FUNCTION_LOCATIONS + CLASS_LOCATIONS + OTHER_LOCATIONS)
    source = IMPORTS + COMMON_DEFINITIONS + generator.generate_program(step_count=10)
    # The items only read, since they may share one copy of the globals.
    items = ", ".join(generator.generate_value() for _ in range(3))
    source += f"submit_map(lambda item: (item, {generator.generate_read()}), [{items}], describe_result)\n"
    return Script(f"seed_{seed}", source)


def generate_joblib_program(seed):
    """No classes or cells: loky keeps a class between calls, and separates the cells that functions share."""
    return ProgramGenerator(seed, FUNCTION_LOCATIONS).generate_program(step_count=5)


def generate_standard_program(seed):
    """Return the source of `initialize_SEED` and `submit_jobs_SEED`, and of what they use.

    Only workers change state, and each list is an argument or is created in a worker. A standard pool does
    not see later changes in the caller, and only what a worker assigns lasts in the worker of a drop-in.
    """
    generator = ProgramGenerator(seed, [], suffix=f"_{seed}")
    generator.max_write_count = 4
    lines = [f"{name} = {generator.random.choice(CONSTANTS)}" for name in generator.global_names]
    lines += [generator.generate_function(index, default="None") for index in range(3)]
    lines += [f"def initialize_{seed}():", f"    {generator.function_names[-1]}([])"]
    lines.append(f"def submit_jobs_{seed}():")
    for _ in range(12):
        function, argument = generator.random.choice(generator.function_names), generator.generate_value()
        lines.append(f"    submit({function}, {argument}, observe=describe_result)")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(generate_script(int(sys.argv[1])).source)
