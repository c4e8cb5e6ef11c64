"""Serve a folder, and the uploader's endpoint, on 127.0.0.1: python -m tools.static_server FOLDER PORT."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tools.upload_endpoint import upload_endpoint

ISOLATION_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}


@contextlib.contextmanager
def static_server(
    folder: Path | str, headers: Mapping[str, str] = {}, port: int = 0, uploads: bool = False
) -> Iterator[str]:
    """Serve `folder` from a thread, adding `headers` to every response. Yields a URL with no final slash."""

    class Handler(upload_endpoint() if uploads else SimpleHTTPRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # a worker was terminated during a download
                super().handle()

        def end_headers(self) -> None:
            for name, value in headers.items():
                self.send_header(name, value)
            super().end_headers()

        def log_message(self, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # workers that start together overflow the default of 5

    with Server(("127.0.0.1", port), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with (
        static_server(sys.argv[1], port=int(sys.argv[2]), uploads=True) as url,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(f"Serving {url}/ (Ctrl-C stops it)", flush=True)
        threading.Event().wait()
