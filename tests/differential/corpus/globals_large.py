from tests.differential.calls import submit

table = list(range(30_000))
blob = bytearray(300_000)


def increment_last():
    table[-1] += 1
    blob[-1] += 1
    return table[15_000], table[-1], blob[150_000], blob[-1]


submit(increment_last)
submit(increment_last)
table[15_000] = blob[150_000] = 7
submit(increment_last)
