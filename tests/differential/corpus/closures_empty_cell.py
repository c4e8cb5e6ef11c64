from tests.differential.calls import submit


def run_calls():
    def get_value():
        return value

    submit(get_value, catch=NameError)
    value = 1
    submit(get_value)
    get_value.__closure__[0].cell_contents = value + 1
    submit(get_value)
    del get_value.__closure__[0].cell_contents
    submit(get_value, catch=NameError)


run_calls()
