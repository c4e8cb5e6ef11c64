"""Authentication and scopes: the manager's own token, and the narrower ones that are signed with it."""

import hashlib
import hmac
import math
import time
from base64 import urlsafe_b64encode
from collections.abc import Collection
from dataclasses import dataclass

import jwt

from anyworker.bus.patterns import compile_pattern
from anyworker.stores import codec
from anyworker.stores.store import AccessDenied
from anyworker.validation import validate_choice, validate_names, validate_range

ACTIONS = ("add", "work", "signal", "publish", "subscribe", "admin")
MIN_SIGNING_TOKEN_LENGTH = 16


@dataclass(frozen=True)
class Grant:
    actions: Collection[str] = ("admin",)
    queues: Collection[str] | None = None  # None: all.
    channels: Collection[str] | None = None  # Patterns.
    expires_at: float = math.inf

    def allows(self, *actions: str) -> bool:
        """Whether it allows any of `actions`."""
        return any(action in self.actions for action in ("admin", *actions))

    def has_queue(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues

    def has_channel(self, channel: str) -> bool:
        return self.channels is None or any(
            each == channel or compile_pattern(each)(channel) for each in self.channels
        )

    def require(self, *actions: str, queue: str | None = None, channel: str | None = None) -> None:
        if not self.allows(*actions):
            raise AccessDenied(f"This needs a token that allows {' or '.join(actions)}", 403)
        if queue is not None and not self.has_queue(queue):
            raise AccessDenied(f"The token is not for the queue {queue!r:.80}", 403)
        if channel is not None and not self.has_channel(channel):
            raise AccessDenied(f"The token is not for the channel {channel!r:.80}", 403)


class Keeper:
    def __init__(self, token: str) -> None:
        self._token = token.strip()
        if not self._token.isascii() or not self._token.isprintable() or not self._token:
            raise ValueError("The manager's token must be printable ASCII, and not empty")
        # A signed token may be public, so a brute-force search for the admin token must be slow.
        secret = hashlib.scrypt(self._token.encode(), salt=b"anyworker tokens", n=2**14, r=8, p=1)
        self._key = jwt.PyJWK({"kty": "oct", "k": urlsafe_b64encode(secret).decode()}, "HS256")

    def sign(
        self,
        actions: Collection[str],
        seconds: float,
        queues: Collection[str] | None = None,
        channels: Collection[str] | None = None,
    ) -> str:
        if len(self._token) < MIN_SIGNING_TOKEN_LENGTH:
            raise ValueError(
                f"The manager's token must have {MIN_SIGNING_TOKEN_LENGTH} characters or more "
                "to sign others, or it could be guessed from them"
            )
        claims = {
            "actions": [
                validate_choice("action", each, ACTIONS) for each in validate_names("actions", actions)
            ],
            "queues": None if queues is None else validate_names("queues", queues),
            "channels": None if channels is None else validate_names("channels", channels),
            "exp": math.ceil(time.time() + validate_range("seconds", seconds, 1, 10**9)),
        }
        for queue in queues or ():
            codec.encode_name("queue", queue)
        for channel in channels or ():
            compile_pattern(channel)
        return jwt.encode(claims, self._key, "HS256")

    def verify_token(self, token: object) -> Grant:
        if not isinstance(token, str) or not token.isascii():
            raise AccessDenied("A token is needed", 401)
        if hmac.compare_digest(token, self._token):
            return Grant()
        try:
            claims = jwt.decode(token, self._key, ["HS256"])
        except jwt.ExpiredSignatureError:
            raise AccessDenied("The token has expired", 401) from None
        except (jwt.InvalidTokenError, RecursionError):
            raise AccessDenied("The token is wrong", 401) from None
        return Grant(claims["actions"], claims["queues"], claims["channels"], claims["exp"])
