from tests.differential.calls import submit


def get_rate():
    return 1


def get_price():
    return 10 * get_rate()


def replace_rate():
    global get_rate
    get_rate = int
    return get_price()


submit(get_price)
submit(replace_rate)
submit(get_price)
previous_rate = get_rate


def get_rate():
    return previous_rate() + 1


submit(get_price)
