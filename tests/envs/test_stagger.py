from contextlib import closing

import numpy as np
from scripted_envs import Cue, register_task, train_env
from support import make_small_config

from vsmm.actor.collector import Collector
from vsmm.agent.policy import Policy
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.data.arrays import serialise_arrays
from vsmm.common.wire.messages import RolloutRequest, RunAttempt, Setup
from vsmm.envs.probe import probe_task


def test_equally_long_episodes_are_staggered_and_none_is_truncated():
    config = make_small_config(task=register_task(lambda: Cue(length=20)), batch={"stagger": True, "steps": 20})
    setup = Setup(RunAttempt("test", 0), config.model_dump_json(), probe_task(config).spaces)
    request = RolloutRequest(
        setup, 1, 0, np.arange(32), serialise_arrays(get_module_arrays(Policy(config, setup.spaces)))
    )
    with closing(Collector(setup)) as collector:
        segments = [collector.collect(request) for _ in range(5)]
    assert all(set(segment.episodes.lengths) == {20} and not segment.truncated.any() for segment in segments)
    end_step_counts = [len(set(segment.terminated.argmax(1))) for segment in segments]
    assert end_step_counts[:2] == [1, 1] and min(end_step_counts[2:]) > 12
    np.testing.assert_array_equal(segments[-1].terminated, segments[-2].terminated)


def test_the_extra_steps_count_in_no_metric(tmp_path):
    run = train_env(tmp_path / "run", lambda: Cue(length=10), 4096)
    assert run.read_config().batch.stagger and {line["mean_length"] for line in run.read_metrics()} == {10}
    assert run.read_summary()["steps"] == 4096 and 32 * 12 <= run.read_summary()["episodes"] <= 32 * 13
