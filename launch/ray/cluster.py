"""Connecting to an existing Ray cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...common.errors import InputError
from ...common.wire.sockets import split_address


@contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """Connect to the head at HOST:PORT, or with "auto" to this machine's cluster. Yields the `ray` module."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. Install the cluster's version with: pip install ray==VERSION") from None
    if address != "auto":
        _require_head(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {error}\nRun this command on one of the cluster's nodes."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()  # also terminates this driver's tasks


def _require_head(address: str) -> None:
    """Fail fast: Ray would retry for minutes, and interprets some strings as a request for a new cluster."""
    try:
        socket.create_connection(split_address(f"tcp://{address}"), timeout=5).close()
    except InputError:
        raise InputError(f"--ray {address!r}: give the head's HOST:PORT as `ray start` printed it, or auto.") from None
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). Start one with `ray start --head`."
        ) from None
