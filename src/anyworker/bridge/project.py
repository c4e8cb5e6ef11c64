"""Downloading the application's files and packages into Pyodide's file system, and importing its modules."""

import importlib
import posixpath
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pyodide.ffi import JsException

from anyworker.errors import StartupError
from anyworker.promise.promise import Promise

Download = Callable[[str], Awaitable[Any]]

_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")


class Project:
    def __init__(self, fetch_file: Download, load_package: Download) -> None:
        """Both are JavaScript. `fetch_file(url)` gives an object with `bytes` and `contentType`."""
        self._fetch_file = fetch_file
        self._load_package = load_package
        self._root = Path.cwd()
        self._paths: dict[str, Path] = {}  # By URL.
        self._listed_paths: set[Path] = set()

    def add_files(self, urls_by_name: dict[str, str]) -> Promise[list[None]]:
        for name in urls_by_name:
            if urlsplit(name).scheme or ".." in name.split("/"):
                raise ValueError(
                    f"files: {name!r:.200} is not a path inside the project. "
                    'For a file elsewhere, pass an object such as { "helpers.py": url }'
                )
        return Promise.all(self._add_file(name, url) for name, url in urls_by_name.items())

    async def load_package(self, name: str, module_name: str) -> None:
        """From Pyodide's lock file, unless another wheel has provided the module."""
        try:
            if not find_spec(module_name):
                await self._load_package(name)
        except JsException as error:
            raise StartupError(f"Could not load the package {name}: {error.message}") from None

    async def locate_file(self, name: str, url: str) -> Path:
        """The path of a file that `add_files` was given. Any other file is downloaded now."""
        if (path := self._resolve_name(name)) in self._listed_paths:
            return path
        if url in self._paths:
            return self._paths[url]
        match = re.search(r"([\w-]+)\.py$", urlsplit(url).path)  # A bundler may have made it a data: URL.
        filename = f"{match[1] if match else 'script'}.py"
        source = await self._download_file(filename, url)
        # Each content has its own package, so that it cannot shadow another module.
        path = self._root / f"page_{sha256(source).hexdigest()[:12]}" / filename
        _write_file(path, source)
        return path

    def import_file(self, path: Path) -> ModuleType:
        """As for a script, a listed file's directory goes on `sys.path`. In a package, its parent does."""
        directory = path.parent if path in self._listed_paths else self._root
        while directory != self._root and directory / "__init__.py" in self._listed_paths:
            directory = directory.parent
        if directory != self._root and str(directory) not in sys.path:
            sys.path.insert(0, str(directory))
        name = ".".join(path.relative_to(directory).with_suffix("").parts).removesuffix(".__init__")
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        if getattr(module, "__file__", None) != str(path):
            raise ImportError(f"Cannot import {path.relative_to(self._root)}: {module!r} has the same name")
        return module

    def _resolve_name(self, name: str) -> Path:
        return self._root / posixpath.normpath(name).lstrip("/")

    async def _add_file(self, name: str, url: str) -> None:
        path = self._resolve_name(name)
        _write_file(path, await self._download_file(name, url))
        self._paths[url] = path
        self._listed_paths.add(path)

    async def _download_file(self, name: str, url: str) -> bytes:
        prefix = f"Could not load {url:.200}"
        if not url.startswith("data:") and urlsplit(url).path.endswith("/"):
            raise StartupError(f"{prefix}: it is a directory. List each file in load({{ files }})")
        try:
            response = await self._fetch_file(url)
        except JsException as error:
            raise StartupError(f"{prefix}: {error.message}") from None
        content: bytes = response.bytes.to_bytes()
        is_html = name.endswith(".py") or response.contentType.startswith("text/html")
        if is_html and _HTML_START.match(content) and not name.endswith((".html", ".htm")):
            raise StartupError(
                f"{prefix}: the response is an HTML page, such as a directory listing "
                "or the server's fallback for a missing file"
            )
        return content


@contextmanager
def annotate_import_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:  # These would stop the event loop.
        raise ImportError(f"{url:.200} raised {error!r} as it loaded") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("anyworker."):
            error.add_note('List "anyworker" in load({ packages }), for the whole wheel')
        elif isinstance(error, ModuleNotFoundError) or isinstance(error.__cause__, ModuleNotFoundError):
            error.add_note("List your own modules in load({ files }), and others in load({ packages })")
        if isinstance(error, SyntaxError | ImportError):
            error.add_note(f"Raised while loading {url:.200}")
        raise


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
