"""Print the SHA-256 checksum of each file under a directory, in the format that `sha256sum --check` reads.

After Ctrl-C or a crash, run it again: it continues where it stopped. Checksums are stored for a week, and a
subdirectory's files are read again only if one was added or removed, or has a new size or modification time.

To share the work, run the same command on several machines that mount the directory at the same path, with
ANYWORKER_STORE=redis://HOST:6379. The default store is anyworker.db in the working directory.
"""

import argparse
import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import anyworker as aw

queue = aw.Queue("checksums", keep=timedelta(days=7))


@dataclass
class FileVersion:
    path: Path
    size: int
    modified_ns: int


def read_version(path: Path) -> FileVersion:
    status = path.stat()
    return FileVersion(path, status.st_size, status.st_mtime_ns)


@queue.task
def compute_checksum(file: FileVersion) -> str:
    with file.path.open("rb") as stream:
        checksum = hashlib.file_digest(stream, "sha256").hexdigest()
    if read_version(file.path) != file:
        raise aw.Fail("The file has changed since it was listed")
    return checksum


def list_directories(root: Path) -> Iterator[list[FileVersion]]:
    """Yields the regular files of each directory. Raises `OSError` if one cannot be listed."""
    paths = [path for path in sorted(root.iterdir()) if not path.is_symlink()]
    # The default store may be among them, and it changes during the run.
    yield [
        read_version(path) for path in paths if path.is_file() and not path.name.startswith("anyworker.db")
    ]
    for path in filter(Path.is_dir, paths):
        yield from list_directories(path)


def submit_directory(files: list[FileVersion]) -> aw.Promise[list[str | aw.JobFailed]]:
    # A map with a known id adds only the missing jobs. Other items need another id, so it is their digest.
    map_id = hashlib.sha256(ascii(files).encode()).hexdigest()
    return compute_checksum.options(id=map_id).map(files, errors="return")


def format_line(checksum: str, path: Path) -> bytes:
    name = path.as_posix()
    escaped_name = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    prefix = "" if escaped_name == name else "\\"
    return os.fsencode(f"{prefix}{checksum}  {escaped_name}\n")


def print_checksums(root: Path) -> int:
    """Returns the number of files that failed."""
    directories = [files for files in list_directories(root) if files]
    failure_count = 0
    with queue, aw.Worker(concurrency=4) as worker:
        print(f"Files: {sum(map(len, directories)):,}. Store: {queue.store}", file=sys.stderr)
        worker.register_tasks(queue)
        worker.start().result()
        promises = [submit_directory(files) for files in directories]
        for files, promise in zip(directories, promises, strict=True):
            for file, outcome in zip(files, promise.result(), strict=True):
                if isinstance(outcome, str):
                    sys.stdout.buffer.write(format_line(outcome, file.path.relative_to(root)))
                else:
                    failure_count += 1
                    print(f"{file.path}: {outcome}", file=sys.stderr)
            sys.stdout.flush()
    return failure_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="symbolic links under it are skipped")
    logging.getLogger("anyworker").setLevel(logging.CRITICAL)  # This script prints the failures itself.
    try:
        sys.exit(1 if print_checksums(parser.parse_args().directory.resolve()) else 0)
    except (OSError, aw.StoreError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
