"""An ordinary JavaScript worker. It knows nothing of frames, so its connection answers them for it.

The script runs inside plain_worker.js, whose markers separate one job's messages from the next job's. If that
wrapper or the script fails to load, the script runs directly, and the browser then reports its errors.
"""

import marshal
import os
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import js
from pyodide.ffi import JsException, JsProxy, create_proxy, jsnull, to_js

from anyworker.backends.browser import page, scripts
from anyworker.backends.browser.backend import timers
from anyworker.backends.interface import Connection, Listener
from anyworker.errors import RemoteError, SerializationError, StartupError
from anyworker.promise.executors import log_warning
from anyworker.serialization import buffers, results
from anyworker.serialization.buffers import Body
from anyworker.worker import protocol
from anyworker.worker.protocol import Capabilities, Frame

WRAPPER_PATH = "backends/browser/plain_worker.js"
SERVED_WRAPPER_NAME = "anyworker-plain-worker.js"


def remove_functions(data: Any) -> Any:
    """As in `JSON.stringify`: a key is omitted, and a list element becomes null."""
    if isinstance(data, JsProxy) and not callable(data):
        data = data.to_py()
    if isinstance(data, dict):
        return {key: remove_functions(value) for key, value in data.items() if not callable(value)}
    if isinstance(data, list | tuple):
        return [remove_functions(each) for each in data]
    return None if callable(data) else data


def _convert_none_to_null(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _convert_none_to_null(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_convert_none_to_null(each) for each in data]
    return jsnull if data is None else data


def _get_wrapper_url() -> str:
    if url := page.get_served_worker_url():
        return str(js.URL.new(SERVED_WRAPPER_NAME, url).href)
    return scripts.create_blob_url(WRAPPER_PATH)


class PlainConnection(Connection):
    def __init__(self, listener: Listener, worker_id: int, url: str, module: bool) -> None:
        super().__init__(listener, worker_id)
        self._delivery_id = 0
        self._url = url
        self._module = module
        self._worker: Any = None
        self._event_handler = create_proxy(self._handle_event, roundtrip=False)
        self._token = os.urandom(16).hex()  # The prefix of the wrapper's markers.
        self._is_wrapped = self._has_posted = self._has_reported_stray = self._is_stopped = False
        self._arguments = b""
        self._is_busy = self._has_job_started = False
        self._payloads: list[Any] = []
        self._open_worker(is_wrapped=True)

    def _open_worker(self, is_wrapped: bool) -> None:
        self._close_worker()
        self._is_wrapped, self._has_posted = is_wrapped, False
        if not hasattr(js, "Worker"):
            return
        url = _get_wrapper_url() if is_wrapped else self._url
        try:
            self._worker = js.Worker.new(url, type="module" if self._module else "classic")
        except JsException:
            if is_wrapped:
                self._open_worker(is_wrapped=False)
            return  # A job tries again, and reports it.
        self._worker.onmessage = self._worker.onerror = self._event_handler
        if is_wrapped:
            self._worker.postMessage(
                to_js({"url": self._url, "isModule": self._module, "token": self._token})
            )

    def _close_worker(self) -> None:
        if self._worker is not None:
            self._worker.onmessage = self._worker.onerror = None
            self._worker.terminate()
            self._worker = None

    def send(self, kind: int, body: Body, delivery_id: int = 0, may_transfer: bool = False) -> None:
        if kind == protocol.SETUP:
            self._send_reply(protocol.READY, b"")
        elif kind == protocol.PAYLOAD:
            self._payloads.append(body)
        elif kind == protocol.RUN and isinstance(body, bytes):
            self._delivery_id = delivery_id
            _, [(_, _, arguments)] = marshal.loads(body)
            page.call_soon(partial(self._run_job, arguments or self._payloads.pop()))

    def stop(self, is_forced: bool, on_exit: Callable[[], object]) -> None:
        self._is_busy, self._is_stopped = False, True
        self._close_worker()
        page.call_soon(self._event_handler.destroy)
        on_exit()

    def _run_job(self, arguments: bytes) -> None:
        if self._is_stopped:
            return
        self._is_busy, self._has_reported_stray = True, False
        if self._worker is None:
            self._open_worker(is_wrapped=True)
        self._arguments = arguments
        self._post_job()

    def _post_job(self) -> None:
        if self._worker is None:
            self._fail_job(self._create_load_error())
            return
        self._has_job_started = not self._is_wrapped
        try:
            data = _convert_none_to_null(buffers.load_block(self._arguments)[0])
            self._worker.postMessage(to_js(data, create_pyproxies=False))
        except Exception as error:
            self._fail_job(SerializationError(f"JavaScript cannot take this data: {error}"))

    def _restart_without_wrapper(self) -> None:
        self._open_worker(is_wrapped=False)
        if self._is_busy:
            self._post_job()

    def _handle_event(self, event: Any) -> None:
        if event.type != "message":
            event.preventDefault()
            self._handle_error_event(event)
            return
        if not self._has_posted and not self._is_wrapped:
            log_warning(
                f"{self._url} runs without anyworker's wrapper, so an extra message can become the next "
                "job's result. If the page's Content-Security-Policy forbids blob: workers, set "
                f"{page.WORKER_URL_SETTING} and serve anyworker/{WRAPPER_PATH} beside it as "
                f"{SERVED_WRAPPER_NAME}."
            )
        self._has_posted = True
        data = event.data
        if isinstance(data, str) and data.startswith(self._token):
            self._handle_marker(data.removeprefix(self._token))
        elif not self._has_job_started:
            self._report_stray("message", data)
        else:
            try:
                self._finish_job(protocol.RESULT, results.encode_value(data, b"".join))
            except SerializationError as error:
                self._fail_job(error)

    def _handle_marker(self, marker: str) -> None:
        if marker == "start":
            self._has_job_started = True
        elif marker == "unloadable":
            self._restart_without_wrapper()
        else:
            self._handle_script_error(marker.removeprefix("error "))

    def _handle_error_event(self, event: Any) -> None:
        if not self._has_posted:
            if self._is_wrapped:
                self._restart_without_wrapper()
                return
            self._close_worker()  # The script itself may be broken, and would then never answer.
        if message := getattr(event, "message", None):
            self._handle_script_error(f"{message} ({event.filename}:{event.lineno})")
        else:
            self._fail_job(self._create_load_error())

    def _handle_script_error(self, message: str) -> None:
        if self._has_job_started:
            self._fail_job(RemoteError(message))
        else:
            self._report_stray("error", message)

    def _report_stray(self, kind: str, value: Any) -> None:
        """At most one warning for each job, since a script may post in a loop."""
        if not self._has_reported_stray:
            self._has_reported_stray = True
            log_warning(
                f"Discarded a stray {kind} from {self._url}, which must post one message per job: "
                f"{value!r:.200}"
            )

    def _create_load_error(self) -> StartupError:
        if not hasattr(js, "Worker"):
            return StartupError(
                f"Cannot run {self._url}: a JavaScript worker script needs the Web Worker API, which "
                "this host lacks, as Node.js does. Use a Python script that defines on_message(data)."
            )
        return StartupError(
            f"Cannot load {self._url}. It must exist on this origin, and the page's policy must allow it. "
            "A module must also be free of syntax errors and missing imports."
        )

    def _fail_job(self, error: Exception) -> None:
        self._finish_job(protocol.RAISED, results.encode_failure(error))

    def _finish_job(self, kind: int, body: Any) -> None:
        if self._is_busy:
            self._is_busy = self._has_job_started = False
            self._arguments = b""
            self._send_reply(kind, body)

    def _send_reply(self, kind: int, body: bytes) -> None:
        """The duration is unknown, and is reported as infinite."""
        page.call_soon(
            partial(self.listener.handle_frames, self, [Frame(kind, body, self._delivery_id, inf)])
        )


class PlainBackend:
    attach = b"".join
    capabilities = Capabilities(can_prefetch=False, can_revoke=False, keeps_results_on_kill=False)

    def __init__(self, url: str, module: bool) -> None:
        self._url = page.resolve_url(url) if hasattr(js, "Worker") else url
        self._module = module

    def start_worker(self, listener: Listener, worker_id: int) -> Connection:
        return PlainConnection(listener, worker_id, self._url, self._module)

    def set_timer(self, callback: Callable[[], object], time: float) -> None:
        timers.set_timer(callback, time)
