"""The input of samples/split_and_merge.py, and the digests that its output must have on every runtime."""

from hashlib import sha256
from pathlib import Path

SCRIPT_PATH = Path(__file__).parent / "samples" / "split_and_merge.py"
LINE_COUNT = 20_000


def encode_lines(numbers):
    return "".join(f"{number:05} é\n" for number in numbers).encode()


def write_input(path):
    """A permutation of `range(LINE_COUNT)` in which each number equals its line index modulo 4."""
    path.write_bytes(encode_lines(index * 7_917 % LINE_COUNT for index in range(LINE_COUNT)))


def compute_digests(directory):
    return {path.name: sha256(path.read_bytes()).hexdigest() for path in directory.iterdir()}


# The permutation makes each output an arithmetic sequence, so this neither sorts nor merges.
EXPECTED_NUMBERS = {f"part-{index}.txt": range(index, LINE_COUNT, 4) for index in range(4)}
EXPECTED_NUMBERS["merged.txt"] = range(LINE_COUNT)
EXPECTED_DIGESTS = {
    name: sha256(encode_lines(numbers)).hexdigest() for name, numbers in EXPECTED_NUMBERS.items()
}
