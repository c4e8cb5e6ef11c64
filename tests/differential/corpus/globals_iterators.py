from tests.differential.calls import submit

numbers = iter([1, 2, 3])
pairs = zip("abc", range(3), strict=True)


def read_next():
    return next(numbers), next(pairs)


submit(read_next)
submit(read_next)
read_next()
submit(read_next)
