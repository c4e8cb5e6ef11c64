from typing import NotRequired, Required, TypedDict, get_type_hints, is_typeddict

from tests.differential.calls import submit


class Options(TypedDict, total=False):
    name: Required[str]
    depth: int


class MoreOptions(Options):
    width: int
    height: NotRequired[int]


def describe_keys(cls):
    keys = sorted(cls.__required_keys__), sorted(cls.__optional_keys__)
    return keys, cls.__total__, is_typeddict(cls), get_type_hints(cls), cls(name="a")


submit(describe_keys, Options)
submit(describe_keys, MoreOptions)
