import collections

from tests.differential.calls import submit

settings = {"limits": [1], "tags": {"a"}}
nested = (1, ([],))
history = collections.deque([1], maxlen=2)
buffer = bytearray(b"a")


def mutate_all():
    settings["limits"].append(0)
    nested[1][0].append(0)
    history.append(0)
    buffer.append(48)
    return settings["limits"], sorted(settings["tags"]), nested, history, buffer


submit(mutate_all)
submit(mutate_all)
settings["tags"].add("b")
submit(mutate_all)
nested[1][0].append(7)
submit(mutate_all)
history.append(8)
buffer[0] = 98
submit(mutate_all)
