"""Connecting to a service that is behind a port forwarder, or has only an IPv6 address."""

import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest
from faults.hosts import Network
from support import TIMEOUT_SECONDS, find_free_port, wait_until

from vsmm.common.wire import sockets
from vsmm.common.wire.keys import Keys


def forward_connections(listener, port, accepted):
    """Like `ssh -L`: accept first, and close the connection if nothing listens on `port`."""

    def copy_stream(source, target):
        with suppress(OSError), source, target:
            while data := source.recv(2**16):
                target.sendall(data)

    with suppress(OSError):
        while True:
            downstream, _ = listener.accept()
            accepted.append(downstream)
            try:
                upstream = socket.create_connection(("127.0.0.1", port))
            except OSError:
                downstream.close()
                continue
            for socket_pair in ((downstream, upstream), (upstream, downstream)):
                threading.Thread(target=copy_stream, args=socket_pair, daemon=True).start()


def test_a_forwarder_without_a_service_is_retried_and_no_key_error_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(sockets, "KEY_TIMEOUT_SECONDS", 0.3)
    keys, port, accepted = Keys.generate(), find_free_port(), []
    with (
        sockets.listen() as listener,
        closing(sockets.Client(sockets.get_socket_address(listener), keys, False)) as client,
    ):
        threading.Thread(target=forward_connections, args=(listener, port, accepted), daemon=True).start()
        wait_until(lambda: client.receive(0.05) or len(accepted) > 20)
        with (
            sockets.listen(f"tcp://127.0.0.1:{port}") as service_listener,
            closing(sockets.Server(service_listener, keys, True)),
        ):
            wait_until(lambda: client.receive(0.05) or client.connections)
        listener.shutdown(socket.SHUT_RDWR)
    assert "key" not in caplog.text


CONNECT_SCRIPT = """
import sys
from vsmm.common.wire import sockets
from vsmm.common.wire.keys import Keys

sockets.FAMILY_SECONDS, keys = 0.3, Keys.generate()
server = sockets.Server(sockets.listen(f"tcp://{sys.argv[1]}:5555"), keys, True)
client = sockets.Client(f"tcp://{sys.argv[2]}:5555", keys, False)
while not client.connections:
    client.receive(0.05)
client.close()
server.close()
"""


@pytest.mark.parametrize(("listen", "connect"), [("six", "six"), ("[::]", "both"), ("0.0.0.0", "both")])
def test_a_hostname_resolves_to_the_address_family_that_the_service_listens_on(tmp_path, listen, connect):
    (hosts := tmp_path / "hosts").write_text("::1 six both\n127.0.0.1 both\n")
    with Network() as network:
        network.add("home")
        mount_hosts_prefix = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
        subprocess.run(
            [
                *network.get_command_prefix("home"),
                *mount_hosts_prefix,
                sys.executable,
                "-c",
                CONNECT_SCRIPT,
                listen,
                connect,
            ],
            check=True,
            timeout=TIMEOUT_SECONDS,
        )
