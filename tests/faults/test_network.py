"""An actor on another host, whose link fails silently."""

from faults.cluster import Cluster, make_fault_config
from faults.hosts import Network
from support import wait_until


def test_a_partitioned_actor_is_logged_and_reconnects_automatically(tmp_path):
    with Network() as network, Cluster(tmp_path, make_fault_config(tmp_path, sleep=1e-3)) as cluster:
        address = cluster.get_address("learner", network.add("home"))
        network.add("away")
        cluster.start_learner(host="0.0.0.0", prefix=network.get_command_prefix("home"))
        cluster.start_critic(prefix=network.get_command_prefix("home"))
        for host in ("home", "away"):
            cluster.start_actor(host, learner=address, prefix=network.get_command_prefix(host))
        cluster.wait_for_actors("home", "away")

        wait_for_warning, wait_for_reconnect_log = (
            cluster.expect_log("Actor away has been silent"),
            cluster.expect_log("Actor away is back"),
        )
        network.disconnect_host("away")
        wait_for_warning()
        cluster.wait_for_batches()
        wait_until(lambda: not network.list_connections("away"), description="the end of the dead connection")
        assert "Waiting for the learner" in cluster.read_log("away")
        network.reconnect_host("away")
        wait_for_reconnect_log()
        cluster.kill("home")
        cluster.wait_for_batches()
