"""The two ends of a connection: ZeroMQ with CURVE, client authentication and bounded queues."""

import ipaddress
import logging
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils.monitor import recv_monitor_message

from ..errors import InputError, RunError
from . import codec
from .keys import Keys
from .messages import Message, Rejection
from .shared_memory import SharedMemory

log = logging.getLogger(__name__)

MAX_QUEUED_MESSAGES = 4  # per peer and direction; further messages are dropped, and the protocol resends them
IO_THREADS = 4  # per server; each decrypts the traffic of its own peers
KEY_TIMEOUT_SECONDS = 8
ADDRESS_FAMILY_TIMEOUT_SECONDS = 3  # how long a hostname is tried with IPv4 or IPv6 before switching to the other
KEY_SUGGESTION = (
    "Check that both key files come from the same `vsmm keygen`, and that the address is the right service's."
)


def split_address(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None and not (parts.path or parts.username):
            return parts.hostname, parts.port
    raise InputError(f"{address!r} is not an address of the form tcp://HOST:PORT.")


def join_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def replace_port(address: str, port: int) -> str:
    return join_address(split_address(address)[0], port)


def listen(address: str = "tcp://127.0.0.1:0") -> socket.socket:
    """A listening socket for a `Server`. A parent that keeps it can restart the server on the same port."""
    host, port = split_address(address)
    try:
        address_infos = socket.getaddrinfo("0.0.0.0" if host == "*" else host, port, type=socket.SOCK_STREAM)
        family, *_, socket_address = min(address_infos, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(socket_address, family=family, backlog=1024)
    except UnicodeError:
        raise InputError(f"{address!r} does not contain a valid hostname.") from None
    except OSError as error:
        raise InputError(f"Cannot listen on {address}: {error.strerror}. Choose another address or port.") from None


def get_socket_address(listener: socket.socket, advertised_host: str | None = None) -> str:
    """The address of `listener`. A wildcard host is replaced by `advertised_host`, or else by loopback."""
    host, port, *_ = listener.getsockname()
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host)
    return join_address((advertised_host or loopback) if loopback else host, port)


def _create_socket(context: zmq.Context, socket_type: int, address: str, limit: int) -> zmq.Socket:
    zmq_socket = context.socket(socket_type)
    zmq_socket.sndhwm = zmq_socket.rcvhwm = MAX_QUEUED_MESSAGES
    zmq_socket.linger = 500
    zmq_socket.ipv6 = "[" in address
    # ZeroMQ silently disconnects above this size, so leave a margin in which `decode` rejects with a reason.
    zmq_socket.maxmsgsize = 2 * (limit + codec.MAX_HEADER_BYTES)
    # A peer whose host fails never closes its connection. ZeroMQ's heartbeats would queue behind a large message.
    (
        zmq_socket.tcp_keepalive,
        zmq_socket.tcp_keepalive_idle,
        zmq_socket.tcp_keepalive_intvl,
        zmq_socket.tcp_keepalive_cnt,
    ) = 1, 5, 2, 5
    zmq_socket.tcp_maxrt = 15_000
    return zmq_socket


class _SingleKeyValidator:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._key


class Server:
    """A ROUTER that admits actors, or else only holders of the service key. For use by one thread."""

    def __init__(
        self,
        listener: socket.socket,
        keys: Keys,
        for_actors: bool,
        limit: int = codec.MAX_MESSAGE_BYTES,
        shared_memories: Sequence[SharedMemory] = (),
    ) -> None:
        self.refused = self.bytes_received = self.bytes_sent = 0
        self._limit, self._shared_memories, self._next_warning = limit, shared_memories, 0.0
        self._context = zmq.Context(IO_THREADS)
        # Without an authenticator, CURVE accepts every client that knows the server's public key.
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback("*", _SingleKeyValidator(keys.get_pair(service=not for_actors)[0]))
        address = get_socket_address(listener)
        self.socket = _create_socket(self._context, zmq.ROUTER, address, limit)
        self.socket.curve_publickey, self.socket.curve_secretkey = keys.get_pair(service=True)
        self.socket.curve_server = True
        listener_copy = listener.dup()
        listener_copy.setblocking(False)
        self.socket.use_fd = listener_copy.detach()
        self.socket.bind(address)

    def receive(self, seconds: float = 0) -> tuple[bytes, Message] | None:
        """Return (routing ID, message), or None on a timeout or a rejected message."""
        if not self.socket.poll(int(seconds * 1000)):
            return None
        route, *parts = self.socket.recv_multipart(copy=False)
        self.bytes_received += sum(map(len, parts))
        try:
            return route.bytes, codec.decode(parts, self._limit, self._shared_memories)
        except codec.InvalidMessageError as error:
            self.reject_message(route.bytes, str(error))
            return None

    def reject_message(self, route: bytes, reason: str) -> None:
        self.refused += 1
        self.send(route, Rejection(reason[:1000]))
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + 10
            log.warning("Rejected a message (%d so far): %s.", self.refused, reason)

    def send(self, route: bytes, message: Message) -> None:
        """Non-blocking: a ROUTER drops the message if the peer is disconnected or its queue is full."""
        parts = codec.encode(message)
        self.bytes_sent += sum(map(len, parts))
        self.socket.send_multipart([route, *parts], copy=False)

    def close(self) -> None:
        self.socket.close()
        self._authenticator.stop()
        self._context.term()


def _is_hostname(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def _is_zmq_server(address: str) -> bool:
    """Whether a ZeroMQ server listens at `address`. Such a server sends its greeting first, starting with 0xFF."""
    try:
        with socket.create_connection(split_address(address), timeout=2) as connection:
            return connection.recv(1) == b"\xff"
    except OSError:
        return False


class Client:
    """A DEALER that reconnects automatically. For use by one thread at a time."""

    def __init__(self, address: str, keys: Keys, service: bool) -> None:
        self.address, self._has_hostname = address, _is_hostname(split_address(address)[0])
        self.connections = 0  # the number of successful handshakes
        self._failing_since: float | None = None  # while a ZeroMQ server aborts every handshake
        self._disconnected_since: float | None = time.monotonic()  # while no connection is open
        self._checked_at, self._has_warned = 0.0, False
        self._context = zmq.Context()
        self._socket = _create_socket(self._context, zmq.DEALER, address, codec.MAX_MESSAGE_BYTES)
        self._socket.immediate = 1  # queue nothing while disconnected
        self._socket.handshake_ivl = 0  # a timeout on a suspended or starting service would look like a wrong key
        self._socket.curve_publickey, self._socket.curve_secretkey = keys.get_pair(service)
        self._socket.curve_serverkey = keys.service_public.encode()
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            | zmq.EVENT_CONNECTED
            | zmq.EVENT_DISCONNECTED
            | zmq.EVENT_CLOSED
        )
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"Cannot connect to {address}: {error.strerror}. Write it as tcp://HOST:PORT.") from None

    def send(self, message: Message, shared_memory: SharedMemory | None = None) -> bool:
        """Non-blocking. Returns False if there is no connection or its queue is full."""
        if not self._socket.poll(0, zmq.POLLOUT):
            return False
        try:
            self._socket.send_multipart(codec.encode(message, shared_memory), zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def receive(self, seconds: float) -> Message | None:
        ready = self._socket.poll(int(seconds * 1000))
        self._process_monitor_events()
        if not ready:
            self._try_other_address_family()
            return None
        try:
            return codec.decode(self._socket.recv_multipart(copy=False))
        except codec.ProtocolMismatchError as error:
            raise InputError(f"Cannot work with {self.address}: {error}.") from None
        except codec.InvalidMessageError as error:
            raise RunError(f"Cannot use a message from {self.address}: {error}.") from None

    def _process_monitor_events(self) -> None:
        while self._monitor.poll(0):
            match recv_monitor_message(self._monitor)["event"]:
                case zmq.EVENT_CONNECTED:
                    self._disconnected_since = None
                case zmq.EVENT_DISCONNECTED:
                    self._disconnected_since = time.monotonic()
                case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self.connections, self._failing_since, self._disconnected_since = self.connections + 1, None, None
                case zmq.EVENT_CLOSED:  # nothing listens there
                    self._failing_since = None
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    raise InputError(f"{self.address} does not accept this key. {KEY_SUGGESTION}")
                case zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:  # after which ZeroMQ does not connect again
                    raise InputError(f"No handshake with {self.address} succeeds. {KEY_SUGGESTION}")
                case _:
                    self._diagnose_handshake_failure()

    def _try_other_address_family(self) -> None:
        """ZeroMQ tries one address per hostname: the IPv6 one if enabled, although the service may use IPv4."""
        if (
            self._has_hostname
            and self._disconnected_since is not None
            and time.monotonic() - self._disconnected_since > ADDRESS_FAMILY_TIMEOUT_SECONDS
        ):
            with suppress(zmq.ZMQError):
                self._socket.disconnect(self.address)
            self._socket.ipv6, self._disconnected_since = not self._socket.ipv6, time.monotonic()
            self._socket.connect(self.address)

    def _diagnose_handshake_failure(self) -> None:
        """A server with different keys closes the connection, but so does a port forwarder whose server is down."""
        now = time.monotonic()
        if now - self._checked_at < KEY_TIMEOUT_SECONDS / 8:
            return
        is_zmq_server, self._checked_at = _is_zmq_server(self.address), time.monotonic()
        if not is_zmq_server or self._failing_since is None:  # the server may have started since the disconnect
            self._failing_since, self._has_warned = now if is_zmq_server else None, False
        elif not self.connections and now - self._failing_since > KEY_TIMEOUT_SECONDS:
            raise InputError(f"No handshake with {self.address} succeeds. {KEY_SUGGESTION}")
        elif not self._has_warned:
            self._has_warned = True
            log.warning("%s hangs up during the handshake. %s", self.address, KEY_SUGGESTION)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()
        self._context.term()
