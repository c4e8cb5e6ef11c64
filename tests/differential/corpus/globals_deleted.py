from tests.differential.calls import submit

limit = 3


def get_limit():
    return limit


def delete_limit():
    global limit
    del limit


submit(get_limit)
submit(delete_limit)
submit(get_limit)
del limit
submit(get_limit, catch=NameError)
limit = 4
submit(get_limit)
