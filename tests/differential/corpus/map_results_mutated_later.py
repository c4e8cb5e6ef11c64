from tests.differential.calls import submit, submit_map

state = {}


def store_value(value):
    state["value"] = value
    return state


submit_map(store_value, range(300))
submit(lambda: state)
