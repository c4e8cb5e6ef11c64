from tests.differential.calls import submit_map


class Node:
    pass


SKIP, root, defaults = object(), Node(), []


def classify_item(item):
    return item is SKIP, item is root, item is defaults, isinstance(item, Node)


submit_map(classify_item, [SKIP, root, defaults, Node(), []] * 20)
submit_map(lambda _: Node(), range(3), observe=lambda node: type(node) is Node)
