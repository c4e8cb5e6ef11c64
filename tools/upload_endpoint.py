"""Where web/uploader.html sends its files. It keeps a receipt for each in memory, and not the file."""

import hashlib
import json
import time
import zlib
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

PATH = "/uploads"
MOST_BYTES = 32 * 2**20
SECONDS_EACH = 0.7  # Loopback is so fast that there would be no time to reload.


def upload_endpoint() -> type[SimpleHTTPRequestHandler]:
    """`PUT /uploads?id=&name=&sha256=` takes a gzipped file, and `GET /uploads` lists the receipts."""
    receipts: dict[str, dict[str, str]] = {}  # By job, so that one which runs twice does no harm.

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path == PATH:
                self.answer({"receipts": list(receipts.values())})
            else:
                super().do_GET()

        def do_PUT(self) -> None:
            url = urlsplit(self.path)
            if url.path != PATH:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            try:
                query = dict(parse_qsl(url.query))
                if self.hash_body() != query["sha256"]:
                    raise ValueError("The file does not match its sha256")
                time.sleep(SECONDS_EACH)
                receipts[query["id"]] = {"name": query["name"], "sha256": query["sha256"]}
            except (KeyError, ValueError, zlib.error) as error:
                self.send_error(HTTPStatus.BAD_REQUEST, explain=repr(error))
            else:
                self.answer(receipts[query["id"]])

        def hash_body(self) -> str:
            if not 0 < (length := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
                raise ValueError(f"The body must have 1 to {MOST_BYTES} bytes")
            gunzip = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
            return hashlib.sha256(gunzip.decompress(self.rfile.read(length), MOST_BYTES)).hexdigest()

        def answer(self, value: object) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    return Handler
