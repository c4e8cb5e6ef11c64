from tests.differential.calls import submit

NAME = "-".join(["long", "name"] * 50)
BOUNDS = tuple(range(5))


def compare_identities(name, bounds):
    return name is NAME, bounds is BOUNDS


for _ in range(3):
    submit(compare_identities, NAME, BOUNDS)
submit(compare_identities, "", tuple(range(5)))
