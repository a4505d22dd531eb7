import sys
import threading

import numpy as np
import pytest
from support import SMALL_BATCH, make_small_config

from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, train

parametrize_placements = pytest.mark.parametrize(
    "placement", [Placement(serial=True), Placement()], ids=["serial", "processes"]
)


@parametrize_placements
def test_a_callback_gets_every_update_in_the_calling_thread_and_stops_the_run_there(tmp_path, placement):
    received, config = [], make_small_config(run={"steps": 6 * SMALL_BATCH}, eval={"every": 2 * SMALL_BATCH})

    def callback(metrics):
        assert threading.current_thread() is threading.main_thread()
        received.append(metrics)
        return metrics["batch"] == 3

    result = train(config, tmp_path / "run", placement, callback=callback)
    assert (result.summary["steps"], result.summary["finished"]) == (3 * SMALL_BATCH, False)
    assert resume(result.run_dir, placement=placement, callback=received.append).summary["finished"]
    lines = RunDir(result.run_dir).read_metrics()
    assert [list(metrics) for metrics in received] == [list(line) for line in lines] and "eval_mean_return" in received[
        1
    ]
    assert [metrics["kl"] for metrics in received] == pytest.approx([line["kl"] for line in lines])


@parametrize_placements
def test_a_callbacks_exception_is_raised_after_a_checkpoint(tmp_path, placement):
    with pytest.raises(ZeroDivisionError):
        train(make_small_config(), tmp_path / "run", placement, callback=lambda metrics: 0 / (2 - metrics["batch"]))
    run = RunDir(tmp_path / "run")
    assert (run.load_checkpoint().step, run.read_status()["state"]) == (2 * SMALL_BATCH, "stopped")


@pytest.mark.parametrize(("result", "batch_count"), [(7, 2), ([1], 2), ("done", 2), (np.ones(3), 2), (np.True_, 1)])
def test_only_true_stops_a_run(tmp_path, result, batch_count):
    config = make_small_config(run={"steps": 2 * SMALL_BATCH})
    summary = train(config, tmp_path / "run", Placement(serial=True), callback=lambda metrics: result).summary
    assert summary["steps"] == batch_count * SMALL_BATCH


async def log_async(metrics):
    pass


@pytest.mark.parametrize(("callback", "error"), [(lambda metrics: sys.exit(), SystemExit), (log_async, TypeError)])
def test_sys_exit_or_a_coroutine_ends_the_run_after_a_checkpoint(tmp_path, callback, error):
    with pytest.raises(error):
        train(make_small_config(), tmp_path / "run", Placement(serial=True), callback=callback)
    assert RunDir(tmp_path / "run").load_checkpoint().step == SMALL_BATCH
