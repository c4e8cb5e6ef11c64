"""Which paths may have changed in the caller, from a log that Emscripten writes without entering Python."""

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import js
from pyodide.ffi import to_js
from pyodide_js import FS

ARGUMENT_COUNTS = {
    "onOpenFile": 2,
    "onWriteToFile": 2,
    "onCloseFile": 1,
    "onDeletePath": 1,
    "onMakeDirectory": 2,
    "onMakeSymlink": 2,
    "onMovePath": 2,
}
# These have no events, so their paths are unknown. Each has the flag with which `open` itself calls it.
UNLOCATED = {"truncate": os.O_TRUNC, "chmod": os.O_CREAT, "ftruncate": 0, "fchmod": 0, "utime": 0, "msync": 0}


@dataclass
class Activity:
    paths: set[str] = field(default_factory=set)
    trees: set[str] = field(default_factory=set)  # Created, moved or deleted, with all that is under them.
    written_bytes: Counter[str] = field(default_factory=Counter)
    unlocated_count: int = 0  # Changes whose path is unknown.


class FileEvents:
    def __init__(self) -> None:
        self.log = log = js.Array.new()
        for name in ARGUMENT_COUNTS:
            setattr(FS.trackingDelegate, name, log.push.bind(log, name))
        # There is no `eval` with which to wrap these. A proxy looks up its `apply` trap for each call, so a
        # getter can log the call, and then return no trap.
        for name in UNLOCATED:
            log_call = js.Array.prototype.forEach.bind(js.Array.of(0), log.push.bind(log, name))
            handler = js.Object.defineProperty(js.Object.new(), "apply", to_js({"get": log_call}))
            setattr(FS, name, js.Proxy.new(js.Reflect.get(FS, name), handler))

    def clear(self) -> None:
        self.log.splice(0)

    def read_activity(self) -> Activity:
        activity, previous_name = Activity(), ""
        items = iter(self.log.splice(0).to_py(depth=1))
        for name in items:
            path, *rest = islice(items, ARGUMENT_COUNTS.get(name, 3))
            if name in UNLOCATED:
                activity.unlocated_count += 1
            elif name == "onWriteToFile":
                activity.written_bytes[path] += rest[0]
            elif name in ("onOpenFile", "onCloseFile"):
                if isinstance(path, str) and rest and rest[0] & UNLOCATED.get(previous_name, 0):
                    activity.unlocated_count -= 1  # That call was for this file.
                    activity.written_bytes[path] += 0
                if isinstance(path, str):
                    activity.paths.add(path)
            else:
                activity.trees.update(
                    _resolve_parent(each) for each in (path, *rest) if isinstance(each, str)
                )
            previous_name = name
        return activity


def _resolve_parent(path: str) -> str:
    directory, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(directory), name))
