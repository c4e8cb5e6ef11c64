from tests.differential.calls import submit

total = 0


def add_values(values):
    global total
    total += sum(values)
    return total


for _ in range(3):
    total = 0
    submit(add_values, [4, 5])
submit(add_values, [1])
submit(lambda: total)
