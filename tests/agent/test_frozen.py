"""The frozen modules of a user's encoder."""

import numpy as np
import pytest
import torch
from batches import make_learner_and_batch
from support import make_small_config, train_serially
from user_plugins import FrozenBackbone

from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.store.run_dir import RunDir


def make_config(encoder, **sections):
    task = {"name": "noisy", "options": {"pixels": 21}}
    agent = {"method": "recall", "encoder": f"user_plugins:{encoder}"}
    return make_small_config(task=task, agent=agent, novelty={"source": "none"}, batch={"envs": 4}, **sections)


@pytest.mark.parametrize("encoder", ["FrozenBackbone", "FrozenEncoder"])
def test_a_frozen_module_runs_once_for_each_frame_in_evaluation_mode(tmp_path, monkeypatch, encoder):
    step_counts, modes = [], set()

    def record_call(module, images):
        step_counts.append(len(images))
        modes.add(module.training)

    monkeypatch.setattr(FrozenBackbone, "on_backbone_call", staticmethod(record_call))
    run = RunDir(train_serially(tmp_path / "run", make_config(encoder, run={"steps": 2560})).run_dir)
    assert 2560 < sum(step_counts) < 1.25 * 2560 and modes == {False}
    weights = select_by_prefix("policy", run.load_checkpoint().arrays)
    assert not weights["encoder.own.backbone.norm.running_mean"].any()


@pytest.mark.parametrize(
    ("encoder", "is_cached"), [("FrozenBackbone", True), ("HookedBackbone", False), ("AdaptedBackbone", False)]
)
def test_the_cache_changes_no_update(encoder, is_cached):
    results = []
    for uses_cache in (True, False):
        ppo, batch, digests = make_learner_and_batch(make_config(encoder, ppo={"learning_rate": 1e-5}))
        cache = ppo.policy.encoder.frozen_cache
        assert bool(cache.frame_bytes) == bool(batch.frozen_outputs) == is_cached
        ppo.policy.get_segment_layout().check(batch, len(batch.rewards))
        cache._layouts = cache._layouts if uses_cache else {}
        ppo.policy.observe(batch)
        for _ in range(2):
            metrics = ppo.update(pre_update := ppo.compute_pre_update_outputs(batch, digests), None, 0)
            with torch.no_grad():  # as a moving average would
                ppo.policy.encoder.own.backbone.convolution.weight.neg_()
        results.append([*pre_update.values.ravel(), metrics["gradient_norm"]])
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-4)
