"""A real Prometheus, with the configuration from deploy/, scrapes real runs."""

import json
import shutil
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from faults.cluster import ENVIRONMENT
from support import (
    ROOT,
    TIMEOUT_SECONDS,
    VSMM,
    find_executable,
    find_free_port,
    is_port_open,
    make_edge_case_task,
    wait_until,
    write_small_config,
)

from vsmm.common.errors import InputError
from vsmm.common.wire.sockets import listen

# No one run has every metric: between them these have counts and the autoencoder, hint and reward, a task in parts,
# attention, continuous actions, a reward wrapper, a user's encoder, cells, info, a curriculum and a mixture.
RUNS = [
    {"task": {"name": "mortar"}},
    {
        "task": {
            "name": "clutter",
            "options": {"length": 4},
            "wrappers": ["RecordEpisodeStatistics"],
            "info_keys": ["episode.l"],
            "curriculum": [{}],
            "mixture": [{}],
        },
        "agent": {"method": "recall", "capacity": 4},
    },
    {
        "task": make_edge_case_task("Dial") | {"wrappers": ["ClipReward(0, 0.5)"]},
        "agent": {"method": "vsmm-autoencoder", "encoder": "user_plugins:Reporting"},
    },
]


def reserve_port_pair(listeners):
    while True:
        first_port = listeners.enter_context(listen()).getsockname()[1]
        with suppress(InputError):
            listeners.enter_context(listen(f"tcp://127.0.0.1:{first_port + 1}"))
            return first_port


@pytest.fixture(scope="module")
def query_api(tmp_path_factory):
    prometheus = find_executable("prometheus")
    directory = shutil.copytree(ROOT / "deploy/prometheus", tmp_path_factory.mktemp("prometheus") / "config")
    with ExitStack() as listeners:
        ports, web_port = [reserve_port_pair(listeners) for _ in RUNS], find_free_port()
    config = yaml.safe_load((directory / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    for job in config["scrape_configs"]:
        offset = ["learner", "critic"].index(job["job_name"])
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port + offset}" for port in ports]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    commands = [[prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data"]]
    commands[0].append(f"--web.listen-address=127.0.0.1:{web_port}")
    for port, sections in zip(ports, RUNS, strict=True):
        run = tmp_path_factory.mktemp("run")
        file = write_small_config(run, run={"steps": 10**9}, eval={"every": 4096, "episodes": 4}, **sections)
        commands.append([*VSMM, "train", file, "--run-dir", run / "run", "--metrics-port", str(port)])

    def query_api(path, **query):
        assert all(process.poll() is None for process in processes)
        url = f"http://127.0.0.1:{web_port}/api/v1/{path}?{urlencode(query)}"
        with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)["data"]

    def is_ready():
        with suppress(OSError):
            return is_port_open(web_port) and query_api("query", query="1")

    with ExitStack() as stack:
        processes = []
        termination_stack = ExitStack()
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=directory, env=ENVIRONMENT)))
            termination_stack.callback(processes[-1].terminate)
        stack.enter_context(termination_stack)  # terminate all processes before waiting for any
        wait_until(is_ready, description="Prometheus")
        yield query_api


def test_every_query_of_the_dashboard_returns_data(query_api):
    panels = json.loads((ROOT / "deploy/grafana/dashboards/vsmm.json").read_text())["panels"]
    targets = [target for panel in panels if panel["type"] != "row" for target in panel["targets"]]
    assert targets
    for target in targets:
        query = target["expr"].replace("$__rate_interval", "1m")
        series = wait_until(lambda query=query: query_api("query", query=query)["result"], description=query)
        if "{{" in target["legendFormat"]:
            assert target["legendFormat"].split("{{")[1].rstrip("}") in series[0]["metric"]


def test_each_process_reports_its_memory(query_api):
    def get_process_labels():
        return {
            series["metric"]["process"] for series in query_api("query", query="vsmm_resident_bytes > 1e7")["result"]
        }

    wait_until(lambda: get_process_labels() == {"learner", "critic", "actors", "largest_actor"})


def test_the_rules_are_loaded_and_none_fires_for_a_healthy_run(query_api):
    def get_rules():
        return query_api("rules")["groups"][0]["rules"]

    wait_until(lambda: {rule["health"] for rule in get_rules()} == {"ok"})
    assert {"VsmmRunStalled", "VsmmActorsLost", "VsmmCriticAway"} <= {rule["name"] for rule in get_rules()}
    assert "firing" not in {rule["state"] for rule in get_rules()}
