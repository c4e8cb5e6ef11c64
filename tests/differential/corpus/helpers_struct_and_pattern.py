import operator
import re
import struct
import types

from tests.differential.calls import submit

HEADER = struct.Struct(">H")
pack_header = HEADER.pack
DIGITS = re.compile(r"\d+")
LIMITS = types.MappingProxyType({"size": 2})
get_size = operator.itemgetter("size")


def encode_text(text):
    return HEADER.pack(int(DIGITS.search(text)[0])), pack_header(get_size(LIMITS))


submit(encode_text, "a12")
HEADER = struct.Struct("<I")
submit(encode_text, "a12")
