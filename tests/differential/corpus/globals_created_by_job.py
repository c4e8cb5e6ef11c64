from tests.differential.calls import submit


def load_table():
    global table
    try:
        return "found", table
    except NameError:
        table = [1]
        return "created", table


submit(load_table)
submit(load_table)
submit(lambda: table, catch=NameError)
