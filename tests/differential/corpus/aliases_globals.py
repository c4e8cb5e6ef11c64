from tests.differential.calls import submit

left = right = []


def append_left():
    left.append(1)
    return left is right, right


submit(lambda: left)
submit(append_left)
right = []
submit(append_left)
right = left
submit(append_left)
