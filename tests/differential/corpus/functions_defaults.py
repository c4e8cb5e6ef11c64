from tests.differential.calls import submit


def collect_value(value, values=[], *, scale=1):  # noqa: B006
    values.append(value * scale)
    return values


submit(collect_value, 1)
submit(collect_value, 2)
collect_value(3)
submit(collect_value, 4)
collect_value.__kwdefaults__["scale"] = 10
submit(collect_value, 5)
collect_value.__defaults__ = ([0],)
submit(collect_value, 6)
