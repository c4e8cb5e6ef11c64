from tests.differential.calls import submit


class Command:
    pass


class Start(Command):
    pass


def list_commands():
    return [cls.__name__ for cls in Command.__subclasses__()]


submit(list_commands)


class Stop(Command):
    pass


submit(list_commands)
Start.priority = 1
submit(list_commands)
submit(lambda: type("Temporary", (Command,), {}).__name__)
submit(list_commands)
