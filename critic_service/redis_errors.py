"""Classifies Redis errors as transient or permanent, with a suggestion for each permanent one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from ..common.errors import InputError
from .counts import StoreUnavailableError
from .redis_url import describe_server

# Matched case-insensitively against an error's class name and message: which error codes map to classes depends on
# the redis-py version, and Redis 6 wraps errors raised in a script in its own message. The first match applies.
PERMANENT_ERRORS = {
    "Authentication": "refuses the password, or requires one. Pass it as redis://[USER]:PASSWORD@HOST:PORT",
    "NoPermission|ACL failure|The user executing the script|unknown command": (
        "forbids or lacks a command ({error}). Allow the keys ~vsmm:* and the commands +@hash +@transaction "
        "+@scripting +del +exists +expire +ping +select, or leave out --redis"
    ),
    r"OutOfMemory|\bOOM ": "is at its maxmemory. Raise maxmemory, or leave out --redis",
    "READONLY|MASTERDOWN": "is a read-only replica. Use the URL of its primary",
    "MISCONF": "rejects writes, since it cannot save to its disk. Fix the error in its log, or leave out --redis",
    r"\b(MOVED|ASK)( |Error)|Hash slot not served|in cluster mode": "is a node of a cluster. Use a standalone server",
    "DB index": "has no database of that number. Leave out the URL's /DB",
    r"\[(SSL|X509)(?!: UNEXPECTED_EOF)": "fails with TLS ({error}). Check the URL's scheme and ssl_ options",
    "Error 13 connecting": "denies access to this user ({error}). Check the permissions of its socket",
}
TRANSIENT_ERROR_PATTERN = r"\b(BUSY|NOREPLICAS) |TRYAGAIN|CLUSTERDOWN"


@contextmanager
def translate_redis_errors(client: redis.Redis) -> Iterator[None]:
    """Wrap calls to `client`. Raises `StoreUnavailableError` for transient errors, and `InputError` for all others."""
    try:
        yield
    except Exception as error:  # redis-py may raise any exception class on a non-Redis response
        client.connection_pool.disconnect()  # the host name may resolve to another server on retry
        text = _sanitise_error_text(error, client.connection_pool.connection_kwargs.get("password"))
        if template := next(
            (message for pattern, message in PERMANENT_ERRORS.items() if _matches_error(pattern, error)), None
        ):
            description = template.format(error=text)
        elif isinstance(error, redis.ConnectionError | redis.TimeoutError) or _matches_error(
            TRANSIENT_ERROR_PATTERN, error
        ):
            raise StoreUnavailableError(f"Cannot reach Redis at {describe_server(client)}: {text}") from None
        elif isinstance(error, redis.ResponseError):
            description = f"refuses a command ({text}). Fix that error, or leave out --redis"
        else:
            description = "does not respond with the Redis protocol. Check the URL's host and port"
        raise InputError(f"Redis at {describe_server(client)} {description}.") from None


def _matches_error(pattern: str, error: Exception) -> bool:
    """The server address in a connection error may match any pattern, so it is removed first."""
    text = re.sub(r"(connecting to|reading from|writing to)( unix socket:)? \S+", r"\1", str(error))
    return bool(re.search(pattern, f"{type(error).__name__} {text}", re.IGNORECASE))


def _sanitise_error_text(error: Exception, password: str | None) -> str:
    """Remove `password` and the command's arguments, which redis-py prepends to the message and Redis appends."""
    text = str(error).rpartition("caused error: ")[2].partition(", with args beginning")[0]
    return " ".join((text.replace(password, "…") if password else text).split())[:200].rstrip(".")
