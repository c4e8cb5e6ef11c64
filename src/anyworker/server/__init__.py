"""The manager: a gateway to a store, over HTTP and WebSockets. It keeps nothing that a restart would lose."""

from anyworker.server.app import create_app

__all__ = ["create_app"]
