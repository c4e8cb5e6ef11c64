"""Which requests of a WebSocket each token allows.

A consumer's requests need no further check: the store applies them only under a job's lease token, and no
reply or event has one.
"""

from anyworker.server.access import Grant
from anyworker.server.schemas import ClientRequest, Subscribe, Unsubscribe
from anyworker.stores import requests
from anyworker.stores.codec import decode_name
from anyworker.stores.records import DEFAULT_KEEP_MS, Feed
from anyworker.stores.store import AccessDenied

# Any other request on a queue is for "admin" only.
_ACTIONS: dict[type, tuple[str, ...]] = {
    requests.AddJobs: ("add",),
    requests.GetJobs: ("add", "work"),
    requests.CountJobs: ("add", "work"),
    requests.SettleAndClaim: ("work",),
    requests.UpdateJob: ("work",),
    requests.SyncHistory: ("work",),
    requests.RenewLeases: ("work",),
    requests.PruneJobs: ("work",),
    requests.SendSignal: ("signal",),
}


def authorize_request(request: ClientRequest, grant: Grant) -> None:
    """Raises `AccessDenied`."""
    if isinstance(request, Subscribe | Unsubscribe):
        _authorize_feed(request.feed, grant)
    elif isinstance(request, requests.Publish):
        grant.require("publish", channel=decode_name(request.message.id))
    elif isinstance(request, requests.ListQueues):
        grant.require("admin")
    else:
        grant.require(*_ACTIONS.get(type(request), ("admin",)), queue=decode_name(request.queue))
        if not grant.allows("admin"):
            _authorize_fields(request, grant)


def _authorize_feed(feed: Feed, grant: Grant) -> None:
    name = decode_name(feed.name)
    if feed.kind == "bus":
        grant.require("subscribe", channel=name)
    elif feed.kind == "work":
        grant.require("work", queue=name)
    else:
        grant.require("add", "work", queue=name)


def _authorize_fields(request: ClientRequest, grant: Grant) -> None:
    """For a `grant` that does not allow "admin"."""
    if isinstance(request, requests.SyncHistory) and request.children and not grant.allows("add"):
        raise AccessDenied("A workflow that adds child jobs needs a token that allows both work and add", 403)
    # A history has steps' results and signals' values, and only `SyncHistory` reads it in bounded pages.
    if isinstance(request, requests.GetJobs) and "history" in request.parts:
        raise AccessDenied("Reading a job's history needs a token that allows admin", 403)
    if isinstance(request, requests.PruneJobs):
        if request.keep_count is not None:
            raise AccessDenied("keep_count needs a token that allows admin", 403)
        if request.keep_ms is not None and request.keep_ms < DEFAULT_KEEP_MS:
            raise AccessDenied(
                f"A keep below {DEFAULT_KEEP_MS // 1000} s needs a token that allows admin", 403
            )
