"""A digest of a command's result, to detect a replay that diverges.

Equal results must have equal digests in every worker, which pickles and `hash` do not guarantee. So only
built-in values count, to a bounded depth and length. Order does not count, since a list may come from a set.
"""

import marshal
from typing import Any
from zlib import crc32

MAX_DEPTH = 3
MAX_ITEM_COUNT = 32
SCALAR_TYPES = (bool, int, float, complex, str, bytes)
CONTAINER_TYPES = (list, tuple, dict, set, frozenset)
MARSHAL_VERSION = 2  # Later versions encode whether a value is shared or interned.


def compute_digest(value: Any, depth: int = MAX_DEPTH) -> int:
    """0 for `None` and for a value that is not compared."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return crc32(marshal.dumps(value, MARSHAL_VERSION))
    if not depth or kind not in CONTAINER_TYPES:
        return 0
    items = () if len(value) > MAX_ITEM_COUNT else value.items() if kind is dict else value
    digests = sorted(compute_digest(each, depth - 1) for each in items)
    return crc32(marshal.dumps((len(value), digests), MARSHAL_VERSION))
