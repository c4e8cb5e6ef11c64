from tests.differential.calls import submit, submit_map

seen = []


def record_item(item):
    seen.append(item)
    return seen[0] == "caller", "job" in seen


seen.append("caller")
submit(record_item, "job")
submit_map(record_item, range(20))
submit(lambda: seen)
submit_map(lambda _: len(seen), range(20))
