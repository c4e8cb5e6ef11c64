from tests.differential.calls import submit

UNSET = object()


class Query:
    EMPTY = UNSET


def compare_sentinels(argument, default=UNSET):
    return argument is UNSET, default is UNSET, Query.EMPTY is UNSET


for _ in range(2):
    submit(compare_sentinels, UNSET)
submit(compare_sentinels, object())
UNSET = object()
submit(compare_sentinels, UNSET)
