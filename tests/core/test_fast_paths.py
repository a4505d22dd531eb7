import numpy as np
import pytest
import torch
from batches import make_learner_and_batch
from gymnasium.spaces import Box
from support import make_small_config, train_serially

from vsmm.agent.encoders.blocks import Blocks
from vsmm.agent.encoders.pictures import PictureEncoder, PooledEncoder
from vsmm.common.compute import precision
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.store.run_dir import RunDir


@pytest.mark.parametrize("encoder_class", [PictureEncoder, PooledEncoder])
@pytest.mark.parametrize("shape", [(84, 84, 3), (20, 61, 1), (200, 150, 4)])
def test_blocks_give_the_plain_layers_outputs_and_gradients(encoder_class, shape):
    """Rounding can flip a ReLU or an argmax, changing a gradient by about 1%. A real bug fails for every seed."""

    def measure_error(seed):
        torch.manual_seed(seed)
        encoder, images = (
            encoder_class(Box(0, 255, shape, np.uint8), 8),
            torch.randint(256, (40, *shape), dtype=torch.uint8),
        )
        indices, weights, results = torch.randperm(40)[:29], torch.randn(29, 8), []
        for outputs in (encoder.encode_unnormalised(images[indices]), Blocks(encoder, images)(indices)):
            gradients = torch.autograd.grad((outputs * weights).sum(), [*encoder.convolutions.parameters()])
            results.append([outputs, *gradients])
        return max((expected - actual).norm() / expected.norm() for expected, actual in zip(*results, strict=True))

    assert any(measure_error(seed) < 1e-4 for seed in range(12))


@pytest.mark.parametrize(("task", "method"), [("noisy", "guided"), ("memory", "lstm"), ("distractor", "transformer")])
def test_a_gradient_in_bfloat16_is_near_the_one_in_float32(task, method):
    gradients = []
    for name in ("float32", "bfloat16"):
        one_step = {"epochs": 1, "minibatches": 1}
        config = make_small_config(task={"name": task}, agent={"method": method}, run={"precision": name}, ppo=one_step)
        ppo, batch, digests = make_learner_and_batch(config)
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), None, 0)
        gradients.append(np.concatenate([*select_by_prefix("optimizer/mean", ppo.snapshot()[1]).values()], axis=None))
    assert 0 < np.linalg.norm(gradients[0] - gradients[1]) < 0.15 * np.linalg.norm(gradients[0])


@pytest.mark.parametrize(
    ("requested", "has_bfloat16", "seconds", "expected"),
    [
        ("auto", True, 0.3, "bfloat16"),
        ("auto", True, 0.9, "float32"),
        ("auto", False, 0.3, "float32"),
        ("bfloat16", True, 2, "bfloat16"),
        ("bfloat16", False, 0.3, "float32"),
        ("float32", True, 0.3, "float32"),
    ],
)
def test_bfloat16_is_selected_where_it_is_faster_and_the_run_records_it(
    tmp_path, monkeypatch, requested, has_bfloat16, seconds, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    monkeypatch.setattr(precision, "_measure_matmul_seconds", {torch.float32: 1, torch.bfloat16: seconds}.get)
    result = train_serially(tmp_path / "run", make_small_config(run={"precision": requested, "steps": 1}))
    assert result.summary["precision"] == RunDir(result.run_dir).read_config().run.precision == expected
    assert precision.resolve_precision(requested, torch.device("meta")) == "float32"


@pytest.mark.parametrize("task", ["noisy", "clutter"])
def test_parallel_encoder_threads_give_the_same_gradient(task):
    gradients = []
    for threads in (1, 3):
        one_step = {"epochs": 1, "minibatches": 1}
        ppo, batch, digests = make_learner_and_batch(
            make_small_config(task={"name": task}, agent={"method": "recall"}, run={"threads": threads}, ppo=one_step)
        )
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), None, 0)
        gradients.append(np.concatenate([*select_by_prefix("optimizer/mean", ppo.snapshot()[1]).values()], axis=None))
    assert 0 < np.linalg.norm(gradients[0] - gradients[1]) < 2e-3 * np.linalg.norm(gradients[0])
