"""A fake actor whose messages are scripted by the test."""

import time
import uuid
from contextlib import closing, contextmanager

import zmq
from support import TIMEOUT_SECONDS

from vsmm.common.wire.messages import Heartbeat, RolloutRequest, RolloutResponse, Sender
from vsmm.common.wire.sockets import Client


class FakeActor:
    def __init__(self, client, name):
        self.client, self.sender = client, Sender(uuid.uuid4().hex, name, 0)

    def send_bytes(self, *parts):
        assert self.client._socket.poll(1000 * TIMEOUT_SECONDS, zmq.POLLOUT), "no connection"
        self.client._socket.send_multipart(parts)

    def wait_for(self, message_type, repeated_message=None, seconds=TIMEOUT_SECONDS):
        """Return the next message of `message_type`, resending `repeated_message` while waiting."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if repeated_message:
                self.client.send(repeated_message)
            while message := self.client.receive(0.1):
                if isinstance(message, message_type):
                    return message
        raise AssertionError(f"no {message_type.__name__} received within {seconds} s")

    def make_heartbeat(self):
        return Heartbeat(self.sender, False, None, 0, 0)

    def wait_for_request(self):
        return self.wait_for(RolloutRequest, self.make_heartbeat())

    def make_response(self, request, segment):
        return RolloutResponse(self.sender, request.setup.attempt, request.number, request.version, segment)


@contextmanager
def connect_fake_actor(address, keys, name="fake-actor", service=False):
    with closing(Client(address, keys, service)) as client:
        yield FakeActor(client, name)
