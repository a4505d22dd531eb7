"""The metrics of a week's run: `python benchmarks/long_run.py`.

The metrics of a real update of `memory` are passed to the real recorder once per update of a week at 45,000 steps per
second, with the default evaluations. Then `vsmm watch` is timed from the command to the curves. The same is timed
for a million lines without downsampling, as format 1 stores them.
"""

import json
import subprocess
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

from measure import VSMM, describe_hardware

from vsmm.common.store.run_writer import lock_run
from vsmm.launch import Placement, train
from vsmm.learner.recorder import Recorder

STEPS_PER_SECOND, WEEK_SECONDS = 45_000, 7 * 24 * 3600


def generate_updates(line, config, count):
    size, eval_interval = config.batch.size, config.eval.every
    training_metrics = {key: value for key, value in line.items() if not key.startswith("eval_")}
    for batch in range(1, count + 1):
        step = batch * size
        metrics = line if step // eval_interval > (step - size) // eval_interval else training_metrics
        metrics.update(step=step, batch=batch)
        yield metrics


def print_report(name, run):
    size = sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())
    with run.metrics_file.open("rb") as file:
        evaluations = [b'"eval_' in line for line in file]
    started = time.monotonic()
    with subprocess.Popen([*VSMM, "watch", run.path, "--port", "0"], stdout=subprocess.PIPE, text=True) as watch:
        url, _, query = watch.stdout.readline().strip().partition("?")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for path in ("", "api/runs", "api/runs/0/curves"):
            opener.open(f"{url}{path}?{query}").read()
        seconds = time.monotonic() - started
        watch.terminate()
    print(
        f"{name}: {len(evaluations):,} lines, {sum(evaluations):,} evaluations, "
        f"{size / 1e6:,.0f} MB, opens in {seconds:.2f} s"
    )


def main():
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as directory:
        path = train({"run": {"steps": 60_000}}, Path(directory, "run"), Placement(serial=True)).run_dir
        with lock_run(path) as run:
            config, line = run.read_config(), run.read_metrics()[-1]
            with closing(Recorder(run, 1, 0)) as recorder:
                for metrics in generate_updates(line, config, WEEK_SECONDS * STEPS_PER_SECOND // config.batch.size):
                    recorder.record(metrics)
            print_report("A week", run)
            with run.metrics_file.open("w") as file:
                file.writelines(json.dumps(metrics) + "\n" for metrics in generate_updates(line, config, 10**6))
            print_report("Every update", run)


if __name__ == "__main__":
    main()
