"""Faults injected into a real Redis: permanent ones end the run with a suggestion, transient ones are retried."""

import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
import redis
from support import find_executable, find_free_port, wait_until

from vsmm.common.errors import InputError
from vsmm.critic_service.counts import BatchMismatchError, StoreUnavailableError
from vsmm.critic_service.redis_counts import RedisCounts, connect

PASSWORD = "hunter2" * 30  # longer than what Redis quotes of a command


@contextmanager
def run_server(directory, *options):
    """Yield the URL for vsmm, and an admin client with a separate user and socket for injecting faults."""
    port, path = find_free_port(), directory / "socket"
    command = [
        find_executable("redis-server"),
        "--bind",
        "127.0.0.1",
        "--port",
        port,
        "--unixsocket",
        path,
        "--save",
        "",
    ]
    command += ["--dir", directory, "--requirepass", PASSWORD, "--user", "admin", "on", ">key", "~*", "+@all", *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(path.exists, description="Redis")
            admin = redis.Redis(unix_socket_path=str(path), username="admin", password="key", protocol=2)
            yield f"redis://:{PASSWORD}@127.0.0.1:{port}", admin
        finally:
            process.kill()


def capture_error_message(operation, error_type=InputError):
    with pytest.raises(error_type) as error:
        operation()
    message = str(error.value)
    assert "hunter2" not in message and "\n" not in message and len(message) < 400
    return message


def make_populated_store(url, check=True):
    store = RedisCounts(connect(url, check), "run", 100)
    store.restore(0, {}, 0)
    store.add(1, [b"a"], [1])
    return store


def make_command_fault(*lines):
    return lambda admin, directory: [admin.execute_command(*line.split()) for line in lines]


def become_replica(admin, directory):
    admin.execute_command("REPLICAOF", "127.0.0.1", find_free_port())


def become_stale_replica(admin, directory):
    admin.config_set("replica-serve-stale-data", "no")
    become_replica(admin, directory)


def fail_to_save(admin, directory):
    (directory / "dump.rdb").mkdir()
    admin.config_set("save", "3600 1")
    admin.bgsave()
    wait_until(lambda: admin.info("persistence")["rdb_last_bgsave_status"] == "err")


PERMANENT_FAULTS = {
    "no scripts": (make_command_fault("ACL SETUSER default -@scripting"), "+@scripting"),
    "no command of the script": (make_command_fault("ACL SETUSER default -hincrby"), "+@hash"),
    "no keys": (make_command_fault("ACL SETUSER default resetkeys ~other:*"), "~vsmm:*"),
    "full": (make_command_fault("CONFIG SET maxmemory 1"), "maxmemory"),
    "replica": (become_replica, "its primary"),
    "stale replica": (become_stale_replica, "its primary"),
    "cannot save": (fail_to_save, "cannot save to its disk"),
    "new password": (
        make_command_fault("CONFIG SET requirepass other", "CLIENT KILL USER default"),
        "refuses the password",
    ),
}


@pytest.mark.parametrize(("fault", "suggestion"), PERMANENT_FAULTS.values(), ids=PERMANENT_FAULTS)
def test_a_permanent_fault_gives_a_suggestion_on_connect_and_during_a_run(tmp_path, fault, suggestion):
    with run_server(tmp_path) as (url, admin):
        store = make_populated_store(url)
        fault(admin, tmp_path)
        assert suggestion in capture_error_message(lambda: connect(url))
        assert suggestion in capture_error_message(lambda: connect(url, check=False))
        assert suggestion in capture_error_message(lambda: store.add(2, [b"a"], [1]))
        assert suggestion in capture_error_message(lambda: (store.restore(1, {b"a": 1}, 1), store.add(2, [b"a"], [1])))
        store.close()


def test_the_suggested_permissions_suffice_and_the_connection_check_leaves_no_keys(tmp_path):
    with run_server(tmp_path) as (url, admin):
        admin.execute_command("ACL", "SETUSER", "default", "resetkeys", "-@all")
        rules = [word.rstrip(",") for word in capture_error_message(lambda: connect(url)).split() if word[0] in "~+"]
        admin.execute_command("ACL", "SETUSER", "default", *rules)
        connect(url)
        assert admin.dbsize() == 0
        assert make_populated_store(f"{url}/3").snapshot(1) == ({b"a": 1}, 1)


@pytest.mark.parametrize("disabled_commands", [["EVALSHA"], ["MULTI"], ["HELLO", "AUTH"]])
def test_a_redis_without_a_command_is_refused(tmp_path, disabled_commands):
    with run_server(tmp_path, *(word for name in disabled_commands for word in ("--rename-command", name, ""))) as (
        url,
        _,
    ):
        assert "or leave out --redis" in capture_error_message(lambda: connect(url, check=False))


def test_a_wrong_database_is_refused(tmp_path):
    with run_server(tmp_path) as (url, _):
        assert "no database of that number" in capture_error_message(lambda: connect(f"{url}/16", check=False))


def test_a_node_of_a_cluster_is_refused(tmp_path):
    (owner_directory := tmp_path / "other").mkdir()
    bus_port = find_free_port()
    with (
        run_server(tmp_path, "--cluster-enabled", "yes", "--cluster-port", find_free_port()) as (url, admin),
        run_server(owner_directory, "--cluster-enabled", "yes", "--cluster-port", bus_port) as (owner_url, owner),
    ):
        assert "node of a cluster" in capture_error_message(lambda: connect(url, check=False))
        owner.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        admin.execute_command("CLUSTER", "MEET", "127.0.0.1", owner_url.rpartition(":")[2], bus_port)
        wait_until(lambda: "cluster_state:ok" in admin.execute_command("CLUSTER", "INFO").decode())
        assert "node of a cluster" in capture_error_message(lambda: connect(url, check=False))
        assert "node of a cluster" in capture_error_message(lambda: connect(f"{url}/1", check=False))


@pytest.mark.parametrize("greeting", [b"HTTP/1.1 400 ", b"* OK "])  # a web server's and a mail server's
@pytest.mark.parametrize(("scheme", "suggestion"), [("redis", "host and port"), ("rediss", "scheme")])
def test_a_port_that_is_not_redis_is_refused(greeting, scheme, suggestion):
    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer, suppress(OSError):
                    while request_bytes := peer.recv(4096):
                        peer.sendall(greeting + request_bytes.replace(b"\r\n", b" ") + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"{scheme}://:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}"
        assert suggestion in capture_error_message(lambda: connect(url, check=False))
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "url_suffix",
    [
        *("/zero", "/-1", "/1/2", "?foo=1", "?password=a&hunter2=b", "?db=x", "?protocol=4", "?retry=3"),
        *("?decode_responses=True", "?encoding=x", "?socket_timeout=0", "?socket_connect_timeout=nan"),
        *("?ssl_cert_reqs=none", "?connection_class=x"),
    ],
)
def test_an_invalid_url_is_rejected_even_while_redis_is_unavailable(url_suffix):
    url = f"redis://:{PASSWORD}@127.0.0.1:{find_free_port()}{url_suffix}"
    assert "Redis URL" in capture_error_message(lambda: connect(url, check=False))


@pytest.mark.parametrize("option", ["ssl_foo=1", "ssl_cert_reqs=perhaps", "ssl_ca_certs=/no/such/file"])
def test_a_bad_tls_option_is_refused(option):
    assert "Redis URL" in capture_error_message(
        lambda: connect(f"rediss://127.0.0.1:{find_free_port()}?{option}", check=False)
    )


def test_valid_options_and_a_unix_socket_work(tmp_path):
    with run_server(tmp_path) as (url, _):
        for valid_url in (
            f"{url}/?db=2&protocol=2&socket_timeout=9.5&client_name=vsmm&socket_keepalive=true",
            f"{url}/1?protocol=3",
            f"{url}?health_check_interval=5",
            f"unix://{tmp_path}/socket?username=admin&password=key",
        ):
            assert make_populated_store(valid_url).snapshot(1) == ({b"a": 1}, 1)


def test_the_address_of_an_unavailable_redis_is_not_parsed_as_an_error_code(tmp_path):
    assert "Cannot reach Redis" in capture_error_message(lambda: connect(f"unix://{tmp_path}/readonly"))


@contextmanager
def run_blocking_script(admin):
    admin.config_set("busy-reply-threshold", 1)
    blocked_connection = admin.connection_pool.make_connection()
    blocked_connection.send_command("EVAL", "while true do end", 0)
    wait_until(lambda: not is_responsive(admin))
    yield
    admin.script_kill()
    wait_until(lambda: is_responsive(admin))


@contextmanager
def reload_dataset(admin):
    admin.mset({f"filler-{number}": "x" * 2000 for number in range(2000)})
    admin.config_set("rdbcompression", "no")
    admin.config_set("loading-process-events-interval-bytes", 1024)
    admin.config_set("key-load-delay", 50_000)
    admin.connection_pool.make_connection().send_command("DEBUG", "RELOAD")
    wait_until(lambda: admin.info("persistence")["loading"])
    yield
    admin.config_set("key-load-delay", 0)
    wait_until(lambda: not admin.info("persistence")["loading"])


@contextmanager
def require_missing_replica(admin):
    admin.config_set("min-replicas-to-write", 1)
    yield
    admin.config_set("min-replicas-to-write", 0)


@contextmanager
def exhaust_client_limit(admin):
    admin.config_set("maxclients", 1)
    admin.execute_command("CLIENT", "KILL", "USER", "default")
    yield
    admin.config_set("maxclients", 100)


def is_responsive(admin):
    with suppress(redis.ResponseError):
        return admin.ping()


@pytest.mark.parametrize("fault", [run_blocking_script, reload_dataset, require_missing_replica, exhaust_client_limit])
def test_a_transient_fault_is_retryable(tmp_path, fault):
    with run_server(tmp_path, "--enable-debug-command", "local") as (url, admin):
        store = make_populated_store(url)
        with fault(admin):
            assert "Cannot reach Redis" in capture_error_message(
                lambda: store.add(2, [b"a"], [1]), StoreUnavailableError
            )
            assert "Cannot reach Redis" in capture_error_message(lambda: connect(url))
            connect(url, check=False)
        assert store.add(2, [b"a"], [1]).counts == [2]


def test_the_fourth_loss_of_one_checkpoint_ends_the_run_and_a_new_checkpoint_resets_the_count(tmp_path):
    with run_server(tmp_path) as (url, admin):
        store = make_populated_store(url)

        def flush_counts(checkpoint):
            store.restore(checkpoint, {b"a": 1}, 1)
            admin.flushall()
            store.add(checkpoint + 1, [b"a"], [1])

        for checkpoint in (1, 1, 1, 9, 9, 9):
            with pytest.raises(BatchMismatchError):
                flush_counts(checkpoint)
        assert "lost the counts 4 times" in capture_error_message(lambda: flush_counts(9))
        with pytest.raises(BatchMismatchError):
            flush_counts(9)
