"""Read and write a wheel as a mapping from path to content."""

from base64 import urlsafe_b64encode
from hashlib import sha256
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo


def read_wheel(path: Path) -> dict[str, bytes]:
    """RECORD is omitted, since `write_wheel` generates it."""
    with ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if not name.endswith(".dist-info/RECORD")}


def write_wheel(path: Path, files: dict[str, bytes]) -> None:
    record_name = f"{'-'.join(path.name.split('-')[:2])}.dist-info/RECORD"
    record = "".join(f"{name},sha256={_compute_digest(data)},{len(data)}\n" for name, data in files.items())
    with ZipFile(path, "w") as wheel:
        for name, data in (files | {record_name: f"{record}{record_name},,\n".encode()}).items():
            wheel.writestr(ZipInfo(name), data, ZIP_DEFLATED, compresslevel=9)


def _compute_digest(data: bytes) -> str:
    return urlsafe_b64encode(sha256(data).digest()).decode().rstrip("=")
