import json
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import yaml
from support import ROOT, SMALL_BATCH, TIMEOUT_SECONDS, find_executable, make_small_config, train_serially, wait_until

from vsmm.common.metrics import METRICS, format_reference_table
from vsmm.common.prometheus import export_metrics
from vsmm.common.store.run_writer import lock_run
from vsmm.common.wire.keys import Keys
from vsmm.common.wire.sockets import listen
from vsmm.learner.service import serve

METRIC_NAMES = {metric.prometheus_name for metric in METRICS.values()}
DEPLOY = ROOT / "deploy"


def scrape_metrics(listener: socket.socket):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/metrics"
    with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read().decode()


def run_promtool(*arguments, text=None):
    result = subprocess.run([find_executable("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def find_metric_names(text):
    return set(re.findall(r"vsmm_\w+", text))


def test_the_reference_page_is_current():
    page = (ROOT / "docs/metrics.md").read_text()
    assert f"\n\n{format_reference_table()}\n\n" in page, "paste in the output of `python -m vsmm.common.metrics`"


def test_every_metric_follows_prometheus_conventions():
    values = {key: {'a "b"\n': 1, "none": None} if metric.label else 1 for key, metric in METRICS.items()}
    with listen() as listener, export_metrics(listener, lambda: values):
        text = scrape_metrics(listener)
    run_promtool("check", "metrics", text=text)
    assert find_metric_names(text) == METRIC_NAMES and len(METRIC_NAMES) == len(METRICS) and '"none"' not in text


def test_a_lingering_learner_reports_that_it_is_finished(tmp_path):
    """`vsmm_finished` suppresses the alert rules."""
    path = train_serially(tmp_path / "run", make_small_config(run={"steps": SMALL_BATCH})).run_dir
    stop = threading.Event()
    with lock_run(path) as run, listen() as listener, listen() as metrics, ThreadPoolExecutor() as pool:
        learner = pool.submit(
            serve, run, run.load_checkpoint().spaces, listener, None, Keys.generate(), stop, metrics, linger_seconds=600
        )
        try:
            wait_until(lambda: "\nvsmm_finished 1.0\n" in scrape_metrics(metrics))
        finally:
            stop.set()
        learner.result()


def test_the_alert_rules():
    run_promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    run_promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    assert find_metric_names((DEPLOY / "prometheus/alerts.yml").read_text()) <= METRIC_NAMES


def test_the_dashboard_shows_every_metric_from_the_provisioned_source():
    text = (DEPLOY / "grafana/dashboards/vsmm.json").read_text()
    (source,) = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text())["datasources"]
    panels = json.loads(text)["panels"]
    assert find_metric_names(text) == METRIC_NAMES
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {source["uid"]}
    assert len({panel["id"] for panel in panels}) == len(panels)
    boxes = [map(panel["gridPos"].get, "xywh") for panel in panels]
    cells = [(x + x_offset, y + y_offset) for x, y, w, h in boxes for x_offset in range(w) for y_offset in range(h)]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24


def test_stat_panels_show_only_current_values():
    """The last value of a range query would show a dead learner as running for the whole range."""
    panels = json.loads((DEPLOY / "grafana/dashboards/vsmm.json").read_text())["panels"]
    targets = [target for panel in panels if panel["type"] == "stat" for target in panel["targets"]]
    assert targets and all(target["instant"] and not target["range"] for target in targets)
