from tests.differential.calls import submit

shared = []


class Holder:
    values = shared


def create_function(captured):
    def compare_all(argument, default=shared, *, keyword=shared):
        argument.append(1)
        candidates = shared, captured, default, keyword, Holder.values, compare_all.values
        return [candidate is argument for candidate in candidates], shared

    compare_all.values = captured
    return compare_all


compare_all = create_function(shared)
submit(compare_all, shared)
submit(compare_all, [])
submit(compare_all, shared, keyword=[])
Holder.values = []
submit(compare_all, shared)
shared = Holder.values
submit(compare_all, shared)
