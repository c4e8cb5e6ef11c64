"""What routes take from an HTTP request: first its token, and only then its names and its body."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import AfterValidator
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from anyworker.queue.queue import JobQueue
from anyworker.server.access import Grant
from anyworker.server.manager import Manager
from anyworker.stores import codec
from anyworker.stores.store import RequestRefused

T = TypeVar("T")


def _decode_segment(segment: str) -> str:
    codec.encode_name("a name", name := codec.decode_name(segment))
    return name


Name = Annotated[str, Path(description="Any text, percent-encoded"), AfterValidator(_decode_segment)]


async def _get_manager(request: Request) -> Manager:
    manager: Manager = request.app.state.manager
    return manager


CurrentManager = Annotated[Manager, Depends(_get_manager)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def require_grant(*actions: str) -> Any:
    """A dependency: the grant, if it allows one of `actions` on the queue or channel in the path."""

    async def authorize(request: Request, manager: CurrentManager, bearer: Bearer) -> Grant:
        grant = manager.keeper.verify_token(bearer and bearer.credentials)
        names = {key: codec.decode_name(segment) for key, segment in request.path_params.items()}
        grant.require(*actions, queue=names.get("queue"), channel=names.get("channel"))
        return grant

    return Depends(authorize)


def require_queue(*actions: str) -> Any:
    """A dependency: the queue in the path, if the token allows one of `actions` on it."""
    grant_dependency = require_grant(*actions)

    async def open_queue(queue: Name, manager: CurrentManager, _: Grant = grant_dependency) -> JobQueue:
        return manager.open_queue(queue)

    return Depends(open_queue)


def describe_body(schema: dict[str, Any]) -> dict[str, Any]:
    """For OpenAPI only. FastAPI would read a declared body before the token is checked."""
    content = {"application/json": {"schema": {"type": "object", **schema}}}
    return {"requestBody": {"required": True, "content": content}}


async def process_body(request: Request, process: Callable[[dict[str, Any]], T]) -> T:
    """For a body that must be a JSON object."""

    def process_object(fields: Any) -> T:
        if not isinstance(fields, dict):
            raise RequestRefused("The body must be a JSON object")
        return process(fields)

    return await process_json_value(request, process_object)


async def process_json_value(request: Request, process: Callable[[Any], T]) -> T:
    """On a thread, as a large body takes long to decode and encode. An empty body is None."""

    def decode_and_process(body: bytes) -> T:
        try:
            value = codec.decode_document(body.decode("utf-8-sig")) if body else None
        except (TypeError, ValueError) as error:
            raise RequestRefused(f"The body is not valid JSON: {error!s:.200}") from None
        return process(value)

    try:
        return await run_in_threadpool(decode_and_process, await request.body())
    except RecursionError:
        raise RequestRefused("The body is nested too deeply") from None
    except (TypeError, ValueError, OverflowError, ClientDisconnect) as error:
        raise RequestRefused(str(error)) from None
