import http.client
import json
import shutil
import signal
import subprocess
import time
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
from support import TIMEOUT_SECONDS, VSMM, make_small_config, write_status

from vsmm.analysis.watch import watching
from vsmm.common.errors import InputError
from vsmm.common.store.run_writer import create_run


def send_get_request(url, path, **headers):
    """Send `path` verbatim, which urllib does not guarantee, with the query of `url`."""
    path += ("&" if "?" in path else "?") + urlsplit(url).query
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()


def fetch_runs(url):
    return json.loads(send_get_request(url, "/api/runs")[1])


@pytest.fixture(scope="module")
def url(solved):
    with watching([solved], 0) as url:
        yield url


def test_the_command_listens_on_loopback_changes_nothing_and_ends_cleanly(solved):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in solved.rglob("*")}

    before = get_modification_times()
    with subprocess.Popen([*VSMM, "watch", solved, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert len(json.loads(send_get_request(url, "/api/runs/0/episode?variant=longer")[1])["steps"]) == 7
            listening = [
                connection
                for connection in psutil.Process(process.pid).net_connections()
                if connection.status == "LISTEN"
            ]
            assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and get_modification_times() == before


@pytest.mark.parametrize(
    "path",
    [
        "/../watch.py",
        "/%2e%2e/watch.py",
        "/config.toml",
        "/api/runs/1/curves",
        "/api/runs/-1/curves",
        "/api/runs/0/../",
    ],
)
def test_nothing_else_is_served(url, path):
    assert send_get_request(url, path)[0] == 404


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]", 200), ("other.example", 403), ("localhost.other.example", 403), ("", 403)],
)
def test_the_host_must_be_loopback(url, host, status):
    assert send_get_request(url, "/", Host=host)[0] == send_get_request(url, "/api/runs", Host=host)[0] == status


@pytest.mark.parametrize("path", ["/", "/api/runs", "/api/runs/0/curves", "/api/runs/0/episode", "/api/runs/0/memory"])
@pytest.mark.parametrize("query", ["", "token=", f"token={'0' * 32}", "token=%C3%A9"])
def test_nothing_of_a_run_is_served_without_the_token(url, path, query):
    status, body = send_get_request(f"{url.partition('?')[0]}?{query}", path)
    assert status == 403 and b"token is missing or wrong" in body


def test_each_server_has_its_own_token(url, solved):
    with watching([solved], 0) as other_url:
        assert urlsplit(other_url).query != urlsplit(url).query


def test_a_cross_site_episode_request_is_rejected(url):
    assert send_get_request(url, "/api/runs/0/episode", Sec_Fetch_Site="cross-site")[0] == 403


@pytest.mark.parametrize(("query", "message"), [("seed=-1", b"whole number"), ("variant=long", b"'longer'")])
def test_a_bad_query_is_explained(url, query, message):
    status, body = send_get_request(url, f"/api/runs/0/episode?{query}")
    assert status == 400 and message in body


def test_a_port_in_use_and_a_directory_without_a_run_are_rejected(url, solved, tmp_path):
    with pytest.raises(InputError, match="Choose another"), watching([solved], urlsplit(url).port):
        pass
    with pytest.raises(InputError, match="not a run directory"), watching([solved, tmp_path], 0):
        pass


def test_runs_of_the_same_name_are_disambiguated_and_unaffected_by_a_deleted_one(tmp_path):
    paths = [tmp_path / directory / "seed-0" for directory in "ab"]
    for path in paths:
        with create_run(path, make_small_config()):
            pass
    with watching([*paths, paths[0]], 0) as url:
        assert [run["name"] for run in fetch_runs(url)] == ["a/seed-0", "b/seed-0"]
        assert b"no checkpoint yet" in send_get_request(url, "/api/runs/0/episode")[1]
        shutil.rmtree(paths[0])
        assert [run["state"] for run in fetch_runs(url)] == ["unreadable", "not started"]


def test_a_killed_learner_is_not_shown_as_running(copy_of_solved):
    with watching([copy_of_solved], 0) as url:
        for age, state in ((-3600, "running"), (3600, "silent")):
            write_status(copy_of_solved, {"state": "running", "time": time.time() - age})
            assert fetch_runs(url)[0]["state"] == state
