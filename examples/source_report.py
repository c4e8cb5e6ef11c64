"""Report the longest and most deeply nested functions in a directory of Python source, using every core.

The same file runs on CPython and, in a browser, on Pyodide.
"""

import argparse
import ast
import asyncio
import os
import sys
import time
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import anyworker as aw

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*FUNCTIONS, ast.ClassDef)
BLOCKS = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.With, ast.AsyncWith, ast.Try, ast.TryStar, ast.Match)


class Function(NamedTuple):
    path: str
    line: int
    name: str
    length: int
    depth: int


@dataclass
class Sources:
    files: dict[str, bytes] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)


@dataclass
class Report:
    parsed_count: int
    functions: list[Function]
    file_errors: dict[str, str]
    seconds: float = field(compare=False)

    def rank_functions(self, metric: str, count: int = 10) -> list[Function]:
        return sorted(self.functions, key=lambda function: (-getattr(function, metric), function))[:count]


def analyse(file: tuple[str, bytes]) -> list[Function] | str:
    """The job that workers run. Returns the file's functions, or the message of its parse error."""
    path, code = file
    aw.progress(0, 1, path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code, path)  # Given bytes, it honours a BOM or a coding cookie.
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return describe_error(error)
    return list(find_functions(tree, path))


def find_functions(scope: ast.AST, path: str, name: str = "") -> Iterator[Function]:
    max_depth = 0
    pending = [(node, 0) for node in ast.iter_child_nodes(scope)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, SCOPES):
            yield from find_functions(node, path, f"{name}.{node.name}" if name else node.name)
        elif not isinstance(node, ast.expr):
            depth += isinstance(node, BLOCKS)
            max_depth = max(max_depth, depth)
            pending += [(child, depth - is_elif(node, child)) for child in ast.iter_child_nodes(node)]
    if isinstance(scope, FUNCTIONS):
        yield Function(path, scope.lineno, name, (scope.end_lineno or 0) - scope.lineno + 1, max_depth)


def is_elif(parent: ast.AST, child: ast.AST) -> bool:
    # The tree shows `elif` as an `if` inside an `else`; only the column tells them apart.
    return isinstance(parent, ast.If) and isinstance(child, ast.If) and child.col_offset == parent.col_offset


def read_directory(directory: Path, skip: tuple[str, ...] = ()) -> Sources:
    """Read here and send the bytes, since workers in a browser do not share the caller's files."""
    sources = Sources()

    def record_unreadable(error: OSError) -> None:
        sources.unreadable[Path(error.filename).relative_to(directory).as_posix()] = describe_error(error)

    for parent, subdirectories, names in os.walk(directory, onerror=record_unreadable):
        subdirectories[:] = [name for name in subdirectories if name not in skip]
        for path in (Path(parent, name) for name in names if name.endswith(".py")):
            try:
                sources.files[path.relative_to(directory).as_posix()] = path.read_bytes()
            except OSError as error:
                record_unreadable(error)
    return sources


def read_standard_library() -> Sources:
    library = Path(ast.__file__).parent
    if library.is_dir():
        return read_directory(library, skip=("site-packages", "dist-packages", "test", "tests"))
    with zipfile.ZipFile(library) as archive:  # Pyodide keeps it zipped.
        return Sources({name: archive.read(name) for name in archive.namelist() if name.endswith(".py")})


def describe_error(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
    if isinstance(error, RecursionError | MemoryError):  # The parser's two ways to run out of stack.
        return "too deeply nested to parse"
    return getattr(error, "strerror", None) or str(error)


async def build_report(pool: aw.Pool, sources: Sources, progress: Any = True) -> Report:
    """Parse errors are return values, so `map` can send chunks, and any exception fails the whole run."""
    files = list(sources.files.items())
    await pool.start()
    await pool.map(analyse, files[::25])  # Warm up, so that only the work is timed.

    started = time.perf_counter()
    results = await pool.map(analyse, files, progress=progress)
    report = Report(0, [], dict(sources.unreadable), time.perf_counter() - started)

    for path, result in zip(sources.files, results, strict=True):
        if isinstance(result, str):
            report.file_errors[path] = result
        else:
            report.parsed_count += 1
            report.functions += result
    return report


def compute_speed_up(parallel: Report, one_core: Report) -> float:
    if parallel != one_core:
        raise RuntimeError("The parallel run and the one-core run gave different results.")
    return one_core.seconds / parallel.seconds


def print_report(report: Report) -> None:
    print(f"\nFiles parsed: {report.parsed_count:,}. Functions found: {len(report.functions):,}.")
    if report.functions:
        for title, metric in ("Longest, in lines", "length"), ("Most deeply nested, in blocks", "depth"):
            print(f"\n{title}")
            for function in report.rank_functions(metric):
                print(f"{getattr(function, metric):6}  {function.name:44}  {function.path}:{function.line}")
    if report.file_errors:
        print("\nCould not be parsed")
        for path, message in sorted(report.file_errors.items()):
            print(f"  {path}: {message}")
    print(flush=True)


async def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="default: this Python's standard library")
    directory = parser.parse_args(arguments).directory
    if directory and not directory.is_dir():
        parser.error(
            f"{directory} is not a directory" if directory.exists() else f"{directory} does not exist"
        )
    sources = read_directory(directory) if directory else read_standard_library()
    if not sources.files and not sources.unreadable:
        parser.error(f"there are no Python files (*.py) in {directory or 'the standard library'}")

    async with aw.Pool() as pool:
        parallel = await build_report(pool, sources)
    print_report(parallel)
    if not parallel.parsed_count:
        parser.exit(1, "No file could be parsed.\n")
    async with aw.Pool(workers=1) as single:
        one_core = await build_report(single, sources)
    print(
        f"Speed-up: {compute_speed_up(parallel, one_core):.2f}x "
        f"({parallel.seconds:.2f} s on {pool.workers} workers, {one_core.seconds:.2f} s on one, same results)"
    )


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # For names that the terminal cannot show.
    asyncio.run(main())
