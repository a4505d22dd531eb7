"""The fast path for thousands of values, against torch's distributions."""

import numpy as np
import torch
from batches import make_learner_and_batch
from gymnasium import spaces
from scripted_envs import ConstantRewardEnv, register_task
from support import make_small_config
from torch.distributions import Categorical

from vsmm.agent.heads import MASKED_LOGIT
from vsmm.agent.wide_choices import compute_log_prob_and_entropy, sample_choice


def test_log_probabilities_entropies_and_gradients_match_torch():
    generator = torch.Generator().manual_seed(0)
    logits = (
        (3 * torch.randn(7, 300, generator=generator)).index_fill(1, torch.arange(9), MASKED_LOGIT).requires_grad_()
    )
    actions, weights = torch.randint(9, 300, (7,), generator=generator), torch.randn(2, 7, generator=generator)
    reference = Categorical(logits=logits)
    results = []
    for outputs in (compute_log_prob_and_entropy(logits, actions), (reference.log_prob(actions), reference.entropy())):
        results.append((*outputs, *torch.autograd.grad((torch.stack(outputs) * weights).sum(), logits)))
    torch.testing.assert_close(*results)


def test_samples_follow_the_distribution_and_avoid_masked_values():
    logits = torch.full((20_000, 300), MASKED_LOGIT)
    logits[:, [1, 150, 298]] = torch.tensor([0.2, 0.5, 0.3]).log()
    values, counts = sample_choice(logits, np.random.default_rng(0)).unique(return_counts=True)
    assert values.tolist() == [1, 150, 298]
    np.testing.assert_allclose(counts / 20_000, [0.2, 0.5, 0.3], atol=0.015)


def test_the_learner_agrees_with_the_actor_on_wide_masked_actions():
    class Wide(ConstantRewardEnv):
        action_space = spaces.Tuple([spaces.MultiDiscrete([400, 3]), spaces.Box(-1, 1)])

        def action_masks(self):
            return np.arange(403) % 2 == self.time % 2

    config = make_small_config(task=register_task(Wide), agent={"method": "recall"}, run={"precision": "float32"})
    ppo, batch, digests = make_learner_and_batch(config)
    assert (batch.masks[..., :400].argmax(2) == batch.actions[..., 0] % 2).all()
    np.testing.assert_allclose(ppo.compute_pre_update_outputs(batch, digests).log_probs, batch.log_probs, atol=1e-4)
