"""The Lua scripts, and commands in Redis's wire protocol.

Commands are built as Latin-1 text, in which each character is one byte.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha1
from importlib.resources import files

from anyworker.stores.records import STATES

NONE = "\xff"  # An absent argument. Every text is ASCII.
QUEUES_KEY = "anyworker:queues"  # A set of names. No queue's script may touch it, as it has another slot.
BUS_NAME = "%bus"  # Format 1 has the same channels, so a bus spans both formats.
KEY_NAMES = ("about", "records", "index", "bodies", "parts", "metadata")  # As in lua/shared/keys.lua.
FORMAT_1_KEY_NAMES = ("heads", "line", *STATES)
# In a migrating slot, a script that empties a key and then writes to it fails halfway, with no rollback.
# Declaring a key that never exists makes the node refuse each script, unexecuted, until the migration ends.
ABSENT_KEY_NAME = "absent"


def get_key(queue: str, name: str) -> str:
    """The braces put all of a queue's keys in one slot of a cluster."""
    return f"anyworker:{{{queue}}}:{name}"


def get_channel(database: int, name: str) -> str:
    """Channels, unlike keys, are shared by all of a server's databases."""
    return f"anyworker:{database}:{name}"


def _pack_arguments(arguments: Sequence[str]) -> str:
    return "".join([f"${len(argument)}\r\n{argument}\r\n" for argument in arguments])


def pack_command(*arguments: str) -> bytes:
    return f"*{len(arguments)}\r\n{_pack_arguments(arguments)}".encode("latin-1")


@cache
def _read_file(name: str) -> str:
    return files(__package__).joinpath(f"lua/{name}.lua").read_text("ascii")


def _list_files(name: str) -> list[str]:
    """Returns `name`, preceded by the shared files that its `-- include:` line names, recursively."""
    included = " ".join(re.findall(r"^-- include: (.*)", _read_file(name), re.MULTILINE)).split()
    return [*(each for shared in included for each in _list_files(f"shared/{shared}")), name]


class Script:
    """Redis executes a script's whole body at each call, so each has only the shared files that it needs."""

    def __init__(self, name: str) -> None:
        file_names = dict.fromkeys(_list_files(name))
        self.source = re.sub(r"(?m)^ *--.*\n", "", "".join(map(_read_file, file_names)))
        self.digest = sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self.key_names = KEY_NAMES + (FORMAT_1_KEY_NAMES if "shared/format1" in file_names else ())

    def pack(self, database: int, queue: str, arguments: Sequence[str], is_cluster: bool) -> bytes:
        count, prefix = _pack_prefix(self, database, queue, is_cluster)
        return f"*{count + len(arguments)}\r\n{prefix}{_pack_arguments(arguments)}".encode("latin-1")


@lru_cache(4096)
def _pack_prefix(script: Script, database: int, queue: str, is_cluster: bool) -> tuple[int, str]:
    keys = [get_key(queue, name) for name in script.key_names]
    if is_cluster:
        keys.append(get_key(queue, ABSENT_KEY_NAME))
    arguments = ["EVALSHA", script.digest, str(len(keys)), *keys, get_channel(database, queue)]
    return len(arguments), _pack_arguments(arguments)
