from tests.differential.calls import submit


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, []
        if parent:
            parent.children.append(self)


root = Node()
leaf = Node(root)
weights = {root: 1, leaf: 2}


def detach_node(node):
    node.parent.children.remove(node)
    return node.parent is root, len(root.children), weights.get(node)


submit(detach_node, leaf)
submit(detach_node, leaf)
submit(detach_node, Node(root))
