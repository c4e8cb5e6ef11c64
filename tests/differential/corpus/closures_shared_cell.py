from tests.differential.calls import submit


def create_stack():
    depth = 0

    def increment_depth():
        nonlocal depth
        depth += 1

    return increment_depth, lambda: depth


increment_depth, get_depth = create_stack()


def run_pair(writer, reader):
    writer()
    return reader(), get_depth()


submit(run_pair, increment_depth, get_depth)
submit(run_pair, increment_depth, get_depth)
increment_depth()
submit(run_pair, increment_depth, get_depth)
submit(run_pair, create_stack()[0], get_depth)
submit(run_pair, *create_stack())
