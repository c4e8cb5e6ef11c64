import itertools

from tests.differential.calls import submit

identifiers = itertools.count(10, 5)


class Job:
    get_next_id = itertools.count().__next__


def allocate_ids():
    return next(identifiers), next(identifiers), Job.get_next_id()


submit(allocate_ids)
submit(allocate_ids)
allocate_ids()
submit(allocate_ids)
