import threading

from tests.differential.calls import submit

state = threading.local()


class Counter(threading.local):
    def __init__(self):
        self.count = 0


counter = Counter()


def increment_counts():
    state.count = getattr(state, "count", 0) + 1
    counter.count += 1
    return state.count, counter.count


submit(increment_counts)
submit(increment_counts)
state.count = 10
submit(increment_counts)
