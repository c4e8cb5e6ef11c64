"""Pickling NumPy arrays by file name, for the joblib backend. Importing this needs NumPy."""

import atexit
import math
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np  # type: ignore[import-not-found, unused-ignore]

from anyworker.runtime import IN_BROWSER

ARRAY_TYPES = (np.ndarray, np.memmap)


class ArrayFiles:
    """Temporary files for the large arrays of one `Parallel` call. They are deleted with this object."""

    def __init__(self, max_nbytes: float, mmap_mode: str, directory: str | None) -> None:
        self._max_nbytes = max_nbytes
        self._shares_writes = mmap_mode in ("r+", "w+", "readwrite", "write")
        self._directory = directory
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._paths: dict[int, str] = {}

    def reduce_array(self, array: Any) -> Any:
        if array.nbytes <= self._max_nbytes or array.dtype.hasobject:
            return NotImplemented
        key = id(array)
        if key not in self._arrays:
            self._arrays[key] = array
            self._paths.pop(key, None)  # That of a freed array with the same id.
            if not self._shares_writes:  # A file saves nothing until a second batch needs the array.
                return NotImplemented
        order: Any = "F" if array.flags.fnc else "C"
        if key not in self._paths:
            try:
                self._paths[key] = self._write_file(array.T if order == "F" else array)
            except OSError:
                if self._shares_writes or self._directory:
                    raise
                self._max_nbytes = math.inf  # The default directory is full or read-only. Copies still work.
                return NotImplemented
        access = mmap.ACCESS_WRITE if self._shares_writes else mmap.ACCESS_COPY
        return _map_temporary_file, (self._paths[key], access, array.shape, array.dtype, order)

    def _write_file(self, array: Any) -> str:
        directory = self._directory and os.path.expanduser(self._directory)
        if directory:
            os.makedirs(directory, exist_ok=True)
        descriptor, path = tempfile.mkstemp(prefix="anyworker-array-", dir=directory or None)
        weakref.finalize(self, _remove_file, path)
        with open(descriptor, "wb") as file:
            array.tofile(file)
        return path


# `Parallel` calls share a pool, and with it the reducers, so each sets its own files around a submit.
current_files: ContextVar[ArrayFiles | None] = ContextVar("current_files", default=None)


def reduce_argument(array: Any) -> Any:
    if (memmap := _find_shared_memmap(array)) is None:
        files = current_files.get()
        return files.reduce_array(array) if files else NotImplemented
    if _is_mappable(memmap):
        return _reduce_view(array, memmap)
    return _make_read_only, (np.array(array),)  # A write to the copy would be lost, so it must fail.


def reduce_result(array: Any) -> Any:
    memmap = _find_shared_memmap(array)
    return _reduce_view(array, memmap) if memmap is not None and _is_mappable(memmap) else NotImplemented


def _find_shared_memmap(array: Any) -> Any:
    """The memmap that `array` is a view of, unless it is copy-on-write: the file then lacks its changes."""
    if not array.size or array.dtype.hasobject:
        return None
    while (base := getattr(array, "base", None)) is not None:
        if isinstance(base, mmap.mmap):
            return array if isinstance(array, np.memmap) and array.mode not in ("c", None) else None
        array = base
    return None


def _is_mappable(memmap: Any) -> bool:
    """Each Web Worker has a file system of its own."""
    if IN_BROWSER or memmap.filename is None:
        return False
    try:
        with open(memmap.filename, "rb"):  # On Windows a temporary file exists, but cannot be opened again.
            return True
    except OSError:
        return False


def _reduce_view(array: Any, memmap: Any) -> Any:
    mode = "r+" if array.flags.writeable else "r"  # Never "w+", which would truncate the file.
    region = os.fspath(memmap.filename), mode, memmap.offset, memmap.nbytes
    offset = array.ctypes.data - memmap.ctypes.data
    return _map_view, (*region, type(array), array.shape, array.dtype, offset, array.strides)


def _map_view(
    path: str, mode: Any, file_offset: int, byte_count: int, cls: Any, shape: Any, dtype: Any, *layout: Any
) -> Any:
    """`layout` is the view's offset and strides within the mapped bytes."""
    region = np.memmap(path, np.uint8, mode, file_offset, byte_count)
    view = np.ndarray.__new__(cls, shape, dtype, region, *layout)
    if cls is np.memmap:
        view.__array_finalize__(region)  # Copies `filename`, `offset` and `mode`.
    return view


def _map_temporary_file(path: str, access: int, shape: Any, dtype: Any, order: Any) -> Any:
    """Not an `np.memmap`, so that a result is never returned by the name of a temporary file."""
    with open(path, "r+b") as file:
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, access=access), order=order)


def _make_read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _remove_file(path: str, may_retry: bool = True) -> None:
    try:
        with suppress(FileNotFoundError):
            os.unlink(path)
    except PermissionError:  # On Windows, while a worker still maps it.
        if may_retry:
            atexit.register(_remove_file, path, may_retry=False)
