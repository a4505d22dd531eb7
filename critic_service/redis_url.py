"""Creates a client from a Redis URL. Errors never quote the URL, since any substring may be part of a password."""

import os
import re
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..common.errors import InputError

# redis-py forwards any other option unvalidated, which then fails at the first command or corrupts its response.
OPTIONS = ("db", "username", "password", "protocol", "client_name", "health_check_interval", "socket_keepalive")
TIMEOUT_OPTIONS = ("socket_timeout", "socket_connect_timeout")
TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


def make_client(url: str) -> redis.Redis:
    """Does not open a connection."""
    try:
        parts = urlsplit(url)
        if not (
            url.lower().startswith(("redis://", "rediss://", "unix://"))
            and not (parts.fragment or "@" in parts.path + parts.query or parts.port == 0)
            and re.fullmatch("/.+" if parts.scheme == "unix" else "(/[0-9]*)?/?", parts.path)
        ):
            raise ValueError
    except ValueError:
        raise InputError(
            "The Redis URL must have the form redis://[:PASSWORD@]HOST:PORT[/DB], with a number for DB, and any of "
            "/ ? # @ in the password percent-encoded."
        ) from None
    try:
        if not all(_is_valid_option(name, value) for name, value in parse_qsl(parts.query)):
            raise ValueError
        client = redis.Redis.from_url(url, socket_connect_timeout=3, socket_timeout=30, retry=Retry(NoBackoff(), 1))
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, redis.RedisError):
        raise InputError(
            "An option of the Redis URL is unknown, or has an invalid value or file. The query may set only "
            f"{', '.join(OPTIONS + TIMEOUT_OPTIONS)}, and with rediss:// redis-py's ssl_ options."
        ) from None
    return client


def _is_valid_option(name: str, value: str) -> bool:
    if name in TIMEOUT_OPTIONS:
        return 0 < float(value) < 1e9
    if name in TLS_FILE_OPTIONS:
        return os.access(value, os.R_OK)
    return name in OPTIONS or name.startswith("ssl_")


def describe_server(client: redis.Redis) -> str:
    options = client.connection_pool.connection_kwargs
    return options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
