"""Hosts as network namespaces on one bridge, which has a namespace of its own. None has a default route."""

import os
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack

from support import TIMEOUT_SECONDS, find_executable, skip_missing_dependency, wait_until


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


class Network(ExitStack):
    def __enter__(self):
        self._id, self.addresses = f"vsmm-{uuid.uuid4().hex[:8]}", {}
        if subprocess.run(
            [find_executable("ip"), "netns", "add", f"{self._id}-switch"], capture_output=True
        ).returncode:
            skip_missing_dependency("network namespaces need root")
        self.callback(run, "ip", "netns", "delete", f"{self._id}-switch")
        self._run_ip("switch", "link add bridge0 up type bridge")
        return self

    def get_command_prefix(self, host):
        """Return the prefix that runs a command on `host`."""
        return ["ip", "netns", "exec", f"{self._id}-{host}"]

    def _run_ip(self, host, arguments):
        run("ip", "-n", f"{self._id}-{host}", *arguments.split())

    def add(self, host):
        """Create `host` and return its IP address."""
        address = self.addresses[host] = f"10.77.0.{len(self.addresses) + 1}"
        run("ip", "netns", "add", f"{self._id}-{host}")
        self.callback(run, "ip", "netns", "delete", f"{self._id}-{host}")
        self._run_ip("switch", f"link add to-{host} up master bridge0 type veth peer eth0 netns {self._id}-{host}")
        for arguments in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            self._run_ip(host, arguments)
        return address

    def disconnect_host(self, host):
        """Silently drop all packets to and from `host`."""
        self._run_ip("switch", f"link set to-{host} nomaster")

    def reconnect_host(self, host):
        self._run_ip("switch", f"link set to-{host} master bridge0")

    def list_connections(self, host):
        return run(*self.get_command_prefix(host), "ss", "--no-header", "--tcp", "state", "established").splitlines()

    def delay(self, host, milliseconds):
        """Delay each packet to and from `host` by `milliseconds`. Uses VDE, since not every kernel has netem."""
        hub_socket = self.enter_context(tempfile.TemporaryDirectory()) + "/hub"
        self._run_ip("switch", "link add detour up type bridge")
        self._run_ip("switch", f"link set to-{host} master detour")
        for tap, bridge in (("near", "detour"), ("far", "bridge0")):
            self._run_ip("switch", f"tuntap add {tap} mode tap")
            self._run_ip("switch", f"link set {tap} up master {bridge}")
        self._start_on_switch(find_executable("vde_switch"), "--hub", "--tap", "near", "--sock", hub_socket)
        wait_until(lambda: os.path.exists(f"{hub_socket}/ctl"))
        self._start_on_switch(find_executable("wirefilter"), "-v", f"{hub_socket}:tap://far", "-d", str(milliseconds))

    def _start_on_switch(self, *command):
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # Both programs have a console, and exit when their standard input closes.
        process = self.enter_context(
            subprocess.Popen([*self.get_command_prefix("switch"), *command], stdin=subprocess.PIPE, **redirections)
        )
        self.callback(process.send_signal, signal.SIGKILL)
